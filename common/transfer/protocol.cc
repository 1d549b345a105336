#include "common/transfer/protocol.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/net/convert.h"
#include "common/transfer/payload.h"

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
  return geometry.TokenBytes(other) < geometry.TokenBytes(preferred) ? other : preferred;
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
  expect("version", manifest.version(), StateVersionOf(geometry));
  expect("kv_layout", manifest.kv_layout(), "NHD");
  expect("batch_size", manifest.batch_size(), 1);
  expect("num_layers", manifest.num_layers(), geometry.num_layers);
  expect("num_heads", manifest.num_heads(), geometry.num_heads);
  expect("head_dim", manifest.head_dim(), geometry.head_dim);
  expect("seq_lens", absl::StrJoin(manifest.seq_lens(), ","), Cat(tokens.size()));
  KVRELAY_RETURN_IF_ERROR(status);
  if (!geometry.is_uniform()) {
    KVRELAY_ASSIGN_OR_RETURN(const KvGeometry theirs, GeometryOf(manifest));
    if (!theirs.HasSameLayers(geometry)) {
      return Error(absl::StatusCode::kFailedPrecondition, "the manifest has ",
                   DescribeLayers(theirs), ", not ", DescribeLayers(geometry));
    }
  }
  // A peer that ignored PrefillOpen.departure would claim that the tokens determine the KV.
  if (manifest.derived_from_tokens() != provenance.is_derived() ||
      !std::ranges::equal(manifest.tokens(), tokens)) {
    return absl::FailedPreconditionError("the manifest describes other tokens than were asked for");
  }
  return FromProto(manifest.dtype());
}

int ChunkTokens(int first, int end, int max_tokens) {
  if (end - first <= max_tokens) return end - first;
  const int count = CeilDiv(end - first, CeilDiv(end - first, max_tokens));
  return count > kStripTokens ? count - (first + count) % kStripTokens : count;
}

std::vector<int> FirstCursors(const KvGeometry& geometry, SlotRange positions,
                              int first_window_position) {
  std::vector<int> cursors(geometry.num_layers, positions.begin);
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    if (geometry.ShapeOf(layer) == LayerShape()) cursors[layer] = positions.end;
    if (geometry.window.Contains(layer)) {
      cursors[layer] = std::max(positions.begin, first_window_position);
    }
  }
  return cursors;
}

v1::KvChunk GatherChunk(KvStore& store, const KvSlots& slots, DType wire_dtype,
                        const Staged& payload) {
  v1::KvChunk header;
  header.set_layer(slots.layer);
  header.set_num_heads(ChunkHeads(store.geometry().ShapeOf(slots.layer)));
  header.set_first_position(slots.first);
  header.set_num_tokens(slots.count);
  ChunkHasher hasher(header);
  GatherAndHash(store, slots, wire_dtype, payload.data.get(), hasher);
  header.set_checksum(hasher.checksum());
  return header;
}

absl::StatusOr<KvSlots> ChunkSink::PlaceOf(const v1::KvChunk& chunk,
                                           std::span<const int> cursors) const {
  const int layer = chunk.layer(), first = chunk.first_position(), count = chunk.num_tokens();
  if (layer >= 0 && layer < std::ssize(cursors) && cursors[layer] < expected_.end) {
    if (store().geometry().ShapeOf(layer).is_recurrent()) {
      if (first == 0 && count == 1) return pages_.FinalState(layer);
    } else if (first == cursors[layer] && count >= 1 && count <= expected_.end - first) {
      return pages_.Slots(layer, first, count);
    }
  }
  return Damaged(chunk, Cat(" with ", count, " tokens is out of place"));
}

void ChunkSink::MoveCursor(const KvSlots& chunk, std::span<int> cursors) const {
  const bool is_state = store().geometry().ShapeOf(chunk.layer).is_recurrent();
  cursors[chunk.layer] = is_state ? expected_.end : chunk.first + chunk.count;
}

int ChunkSink::num_whole() const {
  const int num_whole = std::ranges::min(cursors_);
  return num_whole < expected_.end && is_all_or_nothing_ ? expected_.begin : num_whole;
}

absl::Status ChunkSink::Take(const v1::KvChunk& chunk, DType wire_dtype) {
  const std::string_view payload = chunk.payload();
  return Take(chunk, {&payload, 1}, wire_dtype);
}

absl::Status ChunkSink::Take(const v1::KvChunk& header, std::span<const std::string_view> payload,
                             DType wire_dtype) {
  const KvGeometry& geometry = store().geometry();
  KVRELAY_ASSIGN_OR_RETURN(const KvSlots slots, PlaceOf(header, cursors_));
  int64_t size_bytes = 0;
  for (const std::string_view piece : payload) size_bytes += std::ssize(piece);
  if (size_bytes != PayloadBytes(geometry, slots, wire_dtype)) {
    return Damaged(header, " has the wrong size");
  }
  if (header.first_head() != 0 || header.num_heads() != ChunkHeads(geometry.ShapeOf(slots.layer))) {
    return Damaged(header, " does not hold every head");
  }
  ChunkHasher hasher(header);
  HashAndScatter(payload, wire_dtype, slots, store(), hasher, scratch_);
  if (hasher.checksum() != header.checksum()) return Damaged(header, " fails its checksum");
  NoteWritten({&slots, 1});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<KvSlots>> ChunkSink::Place(
    const google::protobuf::RepeatedPtrField<v1::KvChunk>& headers) const {
  std::vector<int> cursors = cursors_;
  std::vector<KvSlots> chunks;
  for (const v1::KvChunk& header : headers) {
    KVRELAY_ASSIGN_OR_RETURN(chunks.emplace_back(), PlaceOf(header, cursors));
    const LayerShape shape = store().geometry().ShapeOf(header.layer());
    if (header.first_head() != 0 || header.num_heads() != ChunkHeads(shape)) {
      return Damaged(header, " has other heads than the model");
    }
    MoveCursor(chunks.back(), cursors);
  }
  return chunks;
}

void ChunkSink::KeepOnly(LayerRange layers) {
  for (int layer = 0; layer < std::ssize(cursors_); ++layer) {
    if (!layers.Contains(layer)) cursors_[layer] = expected_.end;
  }
}

bool ChunkSink::OthersEndAt(LayerRange layers, int position) const {
  for (int layer = 0; layer < std::ssize(cursors_); ++layer) {
    if (!layers.Contains(layer) && cursors_[layer] != position) return false;
  }
  return true;
}

void ChunkSink::NoteWritten(std::span<const KvSlots> chunks) {
  for (const KvSlots& chunk : chunks) MoveCursor(chunk, cursors_);
}

}  // namespace kvrelay
