// Messages to and from gRPC's buffers. The bytes are those of ordinary protobuf; only the copies
// and allocations that generated code would make for a chunk's payload are saved.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <string_view>
#include <vector>

#include "common/transfer/staging.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message);

// The PrefillResponse that holds `header`, a chunk without a payload, and `payload`. The result
// points into the staging buffer, and holds it until gRPC has let go of every part of it.
grpc::ByteBuffer EncodeChunk(const v1::KvChunk& header, Staged payload);

// Returns false if `wire` is malformed.
[[nodiscard]] bool Decode(grpc::ByteBuffer& wire, google::protobuf::MessageLite& message);

// As Decode(), but a chunk that is encoded as EncodeChunk() and protobuf's libraries do it gets no
// copy of its payload. Instead, `payload` gets the parts of `wire` that hold it. For every other
// message or encoding, `payload` ends up empty.
[[nodiscard]] bool DecodeInPlace(grpc::ByteBuffer& wire, v1::PrefillResponse& message,
                                 std::vector<grpc::Slice>& payload);

inline std::string_view SliceBytes(const grpc::Slice& slice) {
  return {reinterpret_cast<const char*>(slice.begin()), slice.size()};
}

}  // namespace kvrelay
