#include "common/transfer/grpc_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <string>

namespace kvrelay {
namespace {

// What precedes the contents of a field of bytes, or of a nested message.
std::string FieldPrefix(int field_number, size_t size_bytes) {
  using Output = google::protobuf::io::CodedOutputStream;
  constexpr int kLengthDelimited = 2;
  uint8_t prefix[16];
  uint8_t* end = Output::WriteTagToArray(field_number << 3 | kLengthDelimited, prefix);
  end = Output::WriteVarint64ToArray(size_bytes, end);
  return {prefix, end};
}

// Not MergeFromBoundedZeroCopyStream(): when a damaged message ends early, that backs up beyond the
// reader's last slice, and the reader aborts.
bool Merge(grpc::ByteBuffer& wire, google::protobuf::MessageLite& message) {
  grpc::ProtoBufferReader reader(&wire);
  google::protobuf::io::ZeroCopyInputStream* const stream = &reader;
  return reader.status().ok() && message.ParseFrom<google::protobuf::MessageLite::kMerge>(stream);
}

}  // namespace

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

grpc::ByteBuffer EncodeChunk(const v1::KvChunk& header, Staged payload) {
  const size_t size_bytes = payload.size_bytes;
  char* const data = payload.data.get();
  const std::string fields =
      header.SerializeAsString() + FieldPrefix(v1::KvChunk::kPayloadFieldNumber, size_bytes);
  const grpc::Slice slices[] = {
      FieldPrefix(v1::PrefillResponse::kChunkFieldNumber, fields.size() + size_bytes) + fields,
      {data, size_bytes, [](void* held) { delete static_cast<Staged*>(held); },
       new Staged(std::move(payload))}};
  return {slices, std::size(slices)};
}

bool Decode(grpc::ByteBuffer& wire, google::protobuf::MessageLite& message) {
  message.Clear();
  return Merge(wire, message);
}

bool Decode(grpc::ByteBuffer& wire, v1::PrefillResponse& message) {
  // Clearing a oneof frees its member, whereas clearing a chunk keeps its payload's capacity.
  v1::KvChunk* const recycled = message.release_chunk();
  message.Clear();
  if (recycled) recycled->Clear();
  message.set_allocated_chunk(recycled);
  const bool is_valid = Merge(wire, message);
  // A message of no kind that we know has left the recycled chunk as it was.
  if (recycled && message.has_chunk() && message.chunk().ByteSizeLong() == 0) message.clear_chunk();
  return is_valid;
}

}  // namespace kvrelay
