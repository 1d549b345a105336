// Sessions and their KV as messages.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "common/base/status.h"
#include "common/net/state_proto.h"
#include "common/server/call_gate.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

// Both wait for the engine.
v1::ListSessionsResponse Describe(const Sessions& sessions, std::span<const SessionPtr> listed);

inline v1::Session Describe(const Sessions& sessions, const SessionPtr& session) {
  return Describe(sessions, {&session, 1}).sessions(0);
}

template <typename Request>
std::optional<double> TtlOf(const Request& request) {
  return request.has_ttl_seconds() ? std::optional(request.ttl_seconds()) : std::nullopt;
}

// For Session::creation_key. `call` keeps a caller that uses one idempotency key for different
// calls from getting the session of another.
inline std::string CreationKey(const Caller& caller, const std::string& call) {
  return caller.idempotency_key.empty() ? "" : Cat(caller.idempotency_key, "\n", call);
}

// A BlockSink that makes each block the chunk of `message`, and then calls `send`.
template <typename Message, typename Send>
auto AsChunks(Message& message, int num_heads, Send send) {
  return [&message, num_heads, send](int layer, SlotRange slots, std::string& block) {
    v1::KvChunk& chunk = *message.mutable_chunk();
    chunk.mutable_payload()->swap(block);
    SealChunk(layer, slots, num_heads, chunk.payload(), chunk);
    return send();
  };
}

}  // namespace kvrelay
