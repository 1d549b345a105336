#include "common/transfer/protocol.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/net/convert.h"

namespace kvrelay {
namespace {

absl::Status Damaged(const v1::KvChunk& chunk, const std::string& how) {
  return Error(absl::StatusCode::kDataLoss, "the chunk of layer ", chunk.layer(), " at position ",
               chunk.first_position(), how);
}

}  // namespace

absl::Status CheckFingerprints(const Fingerprint& sender, const Fingerprint& receiver,
                               const char* sender_name, const char* receiver_name) {
  const std::string differences = DescribeDifferences(sender, sender_name, receiver, receiver_name);
  if (differences.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "the workers' models differ in ", differences,
               "; start both with the same --model and --weights",
               sender.quantization.starts_with("int4") && receiver.quantization.starts_with("int4")
                   ? ", and for int4 the same release or --weight-cache"
                   : "");
}

DType Smaller(const KvGeometry& geometry, DType preferred, DType other) {
  return geometry.SlotBytes(other) < geometry.SlotBytes(preferred) ? other : preferred;
}

v1::KvManifest MakeManifest(const Fingerprint& fingerprint, const KvGeometry& geometry,
                            DType wire_dtype, std::span<const Token> tokens,
                            const Provenance& provenance) {
  StateManifest manifest = OneSequence(fingerprint, geometry, tokens, provenance.positions);
  manifest.geometry.dtype = wire_dtype;
  manifest.derived_from_tokens = provenance.is_derived();
  return ToProto(manifest);
}

absl::StatusOr<DType> CheckManifest(const v1::KvManifest& manifest, const Fingerprint& fingerprint,
                                    const KvGeometry& geometry, std::span<const Token> tokens,
                                    const Provenance& provenance) {
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(FromProto(manifest.fingerprint()), fingerprint));
  absl::Status status;
  const auto expect = [&](const char* field, const auto& value, const auto& expected) {
    if (value == expected) return;
    status.Update(Error(absl::StatusCode::kFailedPrecondition, "the manifest's ", field, " is ",
                        value, ", not ", expected));
  };
  expect("format", manifest.format(), "paged");
  expect("version", manifest.version(), kStateVersion);
  expect("kv_layout", manifest.kv_layout(), "NHD");
  expect("batch_size", manifest.batch_size(), 1);
  expect("num_layers", manifest.num_layers(), geometry.num_layers);
  expect("num_heads", manifest.num_heads(), geometry.num_heads);
  expect("head_dim", manifest.head_dim(), geometry.head_dim);
  expect("seq_lens", absl::StrJoin(manifest.seq_lens(), ","), Cat(tokens.size()));
  KVRELAY_RETURN_IF_ERROR(status);
  // A peer that ignored PrefillOpen.departure would claim that the tokens determine the KV.
  if (manifest.derived_from_tokens() != provenance.is_derived() ||
      !std::ranges::equal(manifest.tokens(), tokens)) {
    return absl::FailedPreconditionError("the manifest describes other tokens than were asked for");
  }
  return FromProto(manifest.dtype());
}

int ChunkTokens(int first, int end, int max_tokens) {
  constexpr int kStripTokens = 16;
  if (end - first <= max_tokens) return end - first;
  const int count = CeilDiv(end - first, CeilDiv(end - first, max_tokens));
  return count > kStripTokens ? count - (first + count) % kStripTokens : count;
}

v1::KvChunk GatherChunk(const KvStore& store, const KvSlots& slots, DType wire_dtype,
                        const Staged& payload) {
  store.Gather(slots, wire_dtype, payload.data.get());
  v1::KvChunk header;
  SealChunk(slots.layer, {slots.first, slots.first + slots.count}, store.geometry().num_heads,
            payload.bytes(), header);
  return header;
}

absl::StatusOr<KvSlots> ChunkSink::PlaceOf(const v1::KvChunk& chunk,
                                           std::span<const int> cursors) const {
  const int layer = chunk.layer(), first = chunk.first_position(), count = chunk.num_tokens();
  if (layer < 0 || layer >= std::ssize(cursors) || first != cursors[layer] || count < 1 ||
      count > end_ - first) {
    return Damaged(chunk, Cat(" with ", count, " tokens is out of place"));
  }
  return pages_.Slots(layer, first, count);
}

absl::Status ChunkSink::Take(const v1::KvChunk& chunk, DType wire_dtype) {
  const KvGeometry& geometry = store().geometry();
  KVRELAY_ASSIGN_OR_RETURN(const KvSlots slots, PlaceOf(chunk, cursors_));
  if (std::ssize(chunk.payload()) != slots.count * geometry.SlotBytes(wire_dtype)) {
    return Damaged(chunk, " has the wrong size");
  }
  KVRELAY_RETURN_IF_ERROR(VerifyChunk(chunk, geometry.num_heads));
  store().Scatter(slots, wire_dtype, chunk.payload().data());
  NoteWritten({&slots, 1});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<KvSlots>> ChunkSink::Place(
    const google::protobuf::RepeatedPtrField<v1::KvChunk>& headers) const {
  std::vector<int> cursors = cursors_;
  std::vector<KvSlots> chunks;
  for (const v1::KvChunk& header : headers) {
    if (header.first_head() != 0 || header.num_heads() != store().geometry().num_heads) {
      return Damaged(header, " has other heads than the model");
    }
    KVRELAY_ASSIGN_OR_RETURN(chunks.emplace_back(), PlaceOf(header, cursors));
    cursors[header.layer()] += header.num_tokens();
  }
  return chunks;
}

void ChunkSink::NoteWritten(std::span<const KvSlots> chunks) {
  for (const KvSlots& chunk : chunks) cursors_[chunk.layer] += chunk.count;
}

}  // namespace kvrelay
