// The two halves of StoreSessions and ActivateSessions in peer.proto. They take the same steps as
// takeover.h, and are settled in the same way if they break, but for many sessions in two round
// trips. So a drain can move thousands in its time.
#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <stop_token>
#include <string>

#include "common/base/clock.h"
#include "common/net/peer_set.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Whether the session's record alone is all that another worker needs.
bool CanMoveWithoutKv(const Session& session);

// Sessions that a peer has stored, and that this worker is fenced off from. Nobody can use them
// until the peer has heard of the fences.
struct Handover {
  std::string taker;  // its address
  v1::ActivateSessionsRequest request;
};

// Has the peer at `address` store those of `keys` that can move without KV, that no call holds, and
// that fit one message, and fences them. It fences no more after `stop`.
absl::StatusOr<Handover> HandOver(Sessions& sessions, std::span<const SessionKey> keys,
                                  PeerSet& peers, const std::string& address,
                                  Duration stall_timeout, const std::stop_token& stop);

// Asks the taker to activate the sessions and, until `deadline`, drops the fences of those that it
// has. It may be called again.
absl::Status FinishHandover(Sessions& sessions, const Handover& handover, PeerSet& peers,
                            TimePoint deadline);

// How many of the sessions are still fenced, and so not known to be active on the taker.
int CountUnfinished(Sessions& sessions, const Handover& handover);

absl::Status StoreSessions(Sessions& sessions, const v1::StoreSessionsRequest& request,
                           v1::StoreSessionsResponse& response, Duration stall_timeout,
                           const std::stop_token& cancel);
void ActivateSessions(Sessions& sessions, const v1::ActivateSessionsRequest& request,
                      v1::ActivateSessionsResponse& response);

}  // namespace kvrelay
