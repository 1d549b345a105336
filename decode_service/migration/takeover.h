// The two halves of TakeSession in peer.proto. At every moment a session has one owner or, from the
// fence until the new owner has heard of it, none; and some worker has it stored.
#pragma once

#include <absl/status/status.h>

#include <stop_token>
#include <string>
#include <vector>

#include "common/server/blocking_call.h"
#include "common/transfer/transport.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

using TakingTransport = KvTransport<v1::TakeSessionRequest, v1::TakeSessionResponse>;
using GivingReactor = grpc::ServerBidiReactor<v1::TakeSessionRequest, v1::TakeSessionResponse>;
using GivingCall = BlockingCall<GivingReactor, v1::TakeSessionRequest, v1::TakeSessionResponse>;

// Makes the claimed session ours. After a failure it is as it was, or arriving.
absl::Status TakeSession(Sessions& sessions, Sessions::Claim& claim, Arrival arrival,
                         const std::vector<std::string>& fenced_tickets, TakingTransport& transport,
                         Duration stall_timeout, const std::stop_token& cancel);

// After a failure the session is still ours, or we are fenced.
absl::Status GiveSession(Sessions& sessions, GivingCall& call, Duration stall_timeout);

// Replaces a session of ours by a fence. The takeover `ticket` must have stored it as arriving.
absl::Status Fence(Sessions::Claim& claim, const std::string& ticket);

// Makes an arriving session ours. Its old owner must be known to be fenced to its ticket.
absl::Status Activate(Sessions::Claim& claim);

}  // namespace kvrelay
