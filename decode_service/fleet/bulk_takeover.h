// The two halves of StoreSessions and ActivateSessions in peer.proto. They take the same steps as
// takeover.h, and are settled in the same way if they break, but for many sessions in two round
// trips. So a drain can move thousands in its time.
#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <stop_token>
#include <string>

#include "common/rpc/peer_set.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Whether the session's record alone is all that another worker needs.
bool CanMoveWithoutKv(const Session& session);

// Gives the peer at `address` those of `keys` that can move without KV, that no call holds, and
// that fit one message. Returns how many it was given.
absl::StatusOr<int> GiveSessions(Sessions& sessions, std::span<const SessionKey> keys,
                                 PeerSet& peers, const std::string& address, Duration stall_timeout,
                                 const std::stop_token& stop);

absl::Status StoreSessions(Sessions& sessions, const v1::StoreSessionsRequest& request,
                           v1::StoreSessionsResponse& response, Duration stall_timeout,
                           const std::stop_token& cancel);
void ActivateSessions(Sessions& sessions, const v1::ActivateSessionsRequest& request,
                      v1::ActivateSessionsResponse& response);

}  // namespace kvrelay
