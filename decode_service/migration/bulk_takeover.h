// The two sides of StoreSessions and ActivateSessions in peer.proto. They give the state machine of
// sessions/ownership.h the same events as takeover.h does, but for many sessions in two round
// trips, which lets a drain move thousands in its time.
#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <stop_token>
#include <string>

#include "common/base/clock.h"
#include "decode_service/migration/peers.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Whether the session's record is all that another worker needs.
bool CanMoveWithoutKv(const Session& session);

// The owner's side.

// Sessions that a peer has stored, and for which this worker has stored fences. Nobody can use them
// until the peer has heard of the fences.
struct FencedBatch {
  std::string taker;  // The peer's address.
  v1::ActivateSessionsRequest request;
};

// Sends sessions to `taker`, and fences those that it stores. It leaves out any that needs its KV,
// is claimed, or does not fit the message. It fences no more after `stop`.
absl::StatusOr<FencedBatch> StoreAndFence(Sessions& sessions, std::span<const SessionKey> keys,
                                          Peers& peers, const std::string& taker,
                                          Duration stall_timeout, const std::stop_token& stop);

// Asks the taker to activate the sessions and, until `deadline`, drops the fences of those that it
// has activated. It may be called again for the rest.
absl::Status ActivateOnTaker(SessionTable& table, const FencedBatch& batch, Peers& peers,
                             TimePoint deadline);

// Counts the sessions that are not known to be active on the taker.
int CountStillFenced(const SessionTable& table, const FencedBatch& batch);

// The taker's side.

absl::Status StoreSessions(Sessions& sessions, const v1::StoreSessionsRequest& request,
                           v1::StoreSessionsResponse& response, Duration stall_timeout,
                           const std::stop_token& cancel);
void ActivateSessions(SessionTable& table, const v1::ActivateSessionsRequest& request,
                      v1::ActivateSessionsResponse& response);

}  // namespace kvrelay
