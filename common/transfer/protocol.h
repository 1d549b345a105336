// What the two sides of a hand-off must agree on: versions, the manifest and chunks.
#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/fingerprint.h"
#include "common/kv/pinned_pages.h"
#include "common/kv/provenance.h"
#include "common/model/layer_range.h"
#include "common/net/state_proto.h"
#include "common/transfer/staging.h"

namespace kvrelay {

inline constexpr int kProtocolVersion = 1;

// FAILED_PRECONDITION, naming each field that differs.
absl::Status CheckFingerprints(const Fingerprint& sender, const Fingerprint& receiver,
                               const char* sender_name = "prefill",
                               const char* receiver_name = "decode");

// Returns `other` if a token takes fewer bytes in it, and otherwise `preferred`.
DType Smaller(const KvGeometry& geometry, DType preferred, DType other);

// Describes the KV of `tokens`, a single sequence, whose chunks will come as `wire_dtype`.
v1::KvManifest MakeManifest(const Fingerprint& fingerprint, const KvGeometry& geometry,
                            DType wire_dtype, std::span<const Token> tokens,
                            const Provenance& provenance);

// Checks that a manifest describes exactly the KV that was asked for. Returns the chunks' type.
absl::StatusOr<DType> CheckManifest(const v1::KvManifest& manifest, const Fingerprint& fingerprint,
                                    const KvGeometry& geometry, std::span<const Token> tokens,
                                    const Provenance& provenance);

// The size of the next chunk when the positions [first, end) are to go. Chunks are about equal, and
// end at multiples of 16 tokens, as a store gathers and scatters such strips fastest.
int ChunkTokens(int first, int end, int max_tokens);

// The size of the payload of the chunk that holds `slots`.
inline int64_t PayloadBytes(const KvGeometry& geometry, const KvSlots& slots, DType wire_dtype) {
  return slots.count * geometry.ShapeOf(slots.layer).SlotBytes(wire_dtype);
}

// For each layer, the first of `positions` that has to move. A layer that keeps nothing has none,
// and one with a sliding window none before `first_window_position`.
std::vector<int> FirstCursors(const KvGeometry& geometry, SlotRange positions,
                              int first_window_position);

// Fills `payload`, which has the slots' size as `wire_dtype`. Returns the rest of the chunk.
v1::KvChunk GatherChunk(KvStore& store, const KvSlots& slots, DType wire_dtype,
                        const Staged& payload);

// Writes the chunks that are to fill the positions `expected` of every layer of `pages`, which must
// outlive it. A recurrent layer has a single chunk, with the state after those positions. For
// `first_window_position`, see FirstCursors().
class ChunkSink {
 public:
  ChunkSink(const PinnedPages& pages, SlotRange expected, int first_window_position = 0)
      : pages_(pages),
        expected_(expected),
        is_all_or_nothing_(pages.store().geometry().StateBytes() > 0 ||
                           first_window_position > expected.begin),
        cursors_(FirstCursors(pages.store().geometry(), expected, first_window_position)) {}

  // Verifies the chunk's place and shape, and checks its checksum while writing it. A chunk that
  // fails may therefore leave wrong bytes in slots that are still to arrive, but never counts.
  absl::Status Take(const v1::KvChunk& chunk, DType wire_dtype);
  // The same for a chunk whose payload lies apart from it, in pieces.
  absl::Status Take(const v1::KvChunk& header, std::span<const std::string_view> payload,
                    DType wire_dtype);

  // For chunks whose payloads come over NCCL. Place() verifies the headers and says where the
  // payloads go, and NoteWritten() is called once they are there.
  absl::StatusOr<std::vector<KvSlots>> Place(
      const google::protobuf::RepeatedPtrField<v1::KvChunk>& headers) const;
  void NoteWritten(std::span<const KvSlots> chunks);
  KvStore& store() const { return pages_.store(); }

  // Expects no more chunks of any other layers.
  void KeepOnly(LayerRange layers);
  // Whether every other layer has arrived exactly up to `position`.
  bool OthersEndAt(LayerRange layers, int position) const;

  // A position has arrived when every layer of it that is expected has. A hybrid can go on only
  // from its state, and a model with a sliding window only after a whole window. So with a state,
  // or if window pages are skipped, the positions arrive all at once.
  int num_whole() const;
  bool is_complete() const { return num_whole() == expected_.end; }

 private:
  absl::StatusOr<KvSlots> PlaceOf(const v1::KvChunk& chunk, std::span<const int> cursors) const;
  void MoveCursor(const KvSlots& chunk, std::span<int> cursors) const;

  std::string scratch_;  // for HashAndScatter()
  const PinnedPages& pages_;
  const SlotRange expected_;
  const bool is_all_or_nothing_;
  std::vector<int> cursors_;  // [num_layers] the next position to arrive
};

}  // namespace kvrelay
