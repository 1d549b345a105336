// The two sides of TakeSession in peer.proto. They turn the stream's messages into events for the
// state machine of sessions/ownership.h, and send what it answers.
#pragma once

#include <absl/status/status.h>

#include <optional>
#include <stop_token>
#include <string>

#include "common/server/blocking_call.h"
#include "common/transfer/transport.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

using TakingTransport = KvTransport<v1::TakeSessionRequest, v1::TakeSessionResponse>;
using GivingReactor = grpc::ServerBidiReactor<v1::TakeSessionRequest, v1::TakeSessionResponse>;
using GivingCall = BlockingCall<GivingReactor, v1::TakeSessionRequest, v1::TakeSessionResponse>;

std::string NewFencingToken();

// The taker's side. `request` is the claim's last transition, which asked for this takeover. After
// a failure the session is as it was, or arriving.
absl::Status TakeSession(Sessions& sessions, SessionTable::Claim& claim, Arrival arrival,
                         const ownership::Transition& request, TakingTransport& transport,
                         Duration stall_timeout, const std::stop_token& cancel);

// The owner's side. After a failure this worker still owns the session, or is fenced.
absl::Status GiveSession(Sessions& sessions, GivingCall& call, Duration stall_timeout);

// Gives the event to the claim. Returns the error of its write, or `refusal` if the machine refuses
// it.
absl::Status Advance(SessionTable::Claim& claim, const ownership::Event& event,
                     absl::Status refusal, std::optional<Session> contents = std::nullopt);

}  // namespace kvrelay
