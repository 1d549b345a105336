// Sessions as protobuf messages, for peers and for clients.
#pragma once

#include <span>
#include <string>

#include "common/net/state_proto.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

v1::SessionKey ToProto(const SessionKey& key);
SessionKey FromProto(const v1::SessionKey& proto);

// Both wait for the engine, which knows where the KV is.
v1::ListSessionsResponse Describe(const Sessions& sessions, std::span<const SessionPtr> listed);
v1::Session Describe(const Sessions& sessions, const SessionPtr& session);

// Returns a BlockSink that makes each block the chunk of `message`, and then calls `send`.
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
