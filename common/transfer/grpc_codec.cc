#include "common/transfer/grpc_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <string>

namespace kvrelay {
namespace {

constexpr uint32_t TagOfBytes(int field_number) {
  constexpr int kLengthDelimited = 2;
  return field_number << 3 | kLengthDelimited;
}

// What precedes the contents of a field of bytes, or of a nested message.
std::string FieldPrefix(int field_number, size_t size_bytes) {
  using Output = google::protobuf::io::CodedOutputStream;
  uint8_t prefix[16];
  uint8_t* end = Output::WriteTagToArray(TagOfBytes(field_number), prefix);
  end = Output::WriteVarint64ToArray(size_bytes, end);
  return {prefix, end};
}

// What precedes the payload in a PrefillResponse that holds a chunk.
std::string ChunkPrefix(const v1::KvChunk& header, size_t payload_bytes) {
  const std::string fields =
      header.SerializeAsString() + FieldPrefix(v1::KvChunk::kPayloadFieldNumber, payload_bytes);
  return FieldPrefix(v1::PrefillResponse::kChunkFieldNumber, fields.size() + payload_bytes) +
         fields;
}

// If a message of `size_bytes` that begins with `start` is a ChunkPrefix() and a payload, fills
// `header` and returns the size of the prefix. Otherwise it returns 0.
size_t ReadChunkPrefix(std::string_view start, size_t size_bytes, v1::KvChunk& header) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(start.data()),
                                               std::ssize(start));
  uint32_t length = 0;
  if (input.ReadTag() != TagOfBytes(v1::PrefillResponse::kChunkFieldNumber)) return 0;
  if (!input.ReadVarint32(&length)) return 0;
  const int first = input.CurrentPosition();
  int end = first;
  for (uint32_t tag = 0; (tag = input.ReadTag()) != TagOfBytes(v1::KvChunk::kPayloadFieldNumber);) {
    constexpr int kVarint = 0;  // The only other kind of field in a header is a fixed64.
    uint64_t value = 0;
    if (!(tag % 8 == kVarint ? input.ReadVarint64(&value) : input.Skip(sizeof value))) return 0;
    end = input.CurrentPosition();
  }
  if (!input.ReadVarint32(&length) || !header.ParseFromArray(&start[first], end - first)) return 0;
  // The above is only a guess. Encoding it again proves that protobuf would read the same.
  const std::string prefix = ChunkPrefix(header, length);
  return start.starts_with(prefix) && prefix.size() + length == size_bytes ? prefix.size() : 0;
}

}  // namespace

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

grpc::ByteBuffer EncodeChunk(const v1::KvChunk& header, Staged payload) {
  const size_t size_bytes = payload.size_bytes;
  char* const data = payload.data.get();
  const grpc::Slice slices[] = {
      ChunkPrefix(header, size_bytes),
      {data, size_bytes, [](void* held) { delete static_cast<Staged*>(held); },
       new Staged(std::move(payload))}};
  return {slices, std::size(slices)};
}

// Not ParseFromBoundedZeroCopyStream(): when a damaged message ends early, that backs up beyond the
// reader's last slice, and the reader aborts.
bool Decode(grpc::ByteBuffer& wire, google::protobuf::MessageLite& message) {
  grpc::ProtoBufferReader reader(&wire);
  return reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
}

bool DecodeInPlace(grpc::ByteBuffer& wire, v1::PrefillResponse& message,
                   std::vector<grpc::Slice>& payload) {
  constexpr size_t kMaxPrefixBytes = 128;
  if (!wire.Dump(&payload).ok()) return false;
  std::string start;
  for (const grpc::Slice& slice : payload) {
    start += SliceBytes(slice).substr(0, kMaxPrefixBytes - start.size());
  }
  message.Clear();
  size_t num_to_drop = ReadChunkPrefix(start, wire.Length(), *message.mutable_chunk());
  if (num_to_drop == 0) {
    payload.clear();
    return Decode(wire, message);
  }
  for (auto slice = payload.begin(); num_to_drop > 0; ++slice) {
    const size_t count = std::min(num_to_drop, slice->size());
    *slice = slice->sub(count, slice->size());
    num_to_drop -= count;
  }
  return true;
}

}  // namespace kvrelay
