#include "decode_service/sessions/read_piece.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "kernels/f16_range.h"

namespace kvrelay {

absl::Status ReadPiece(const PinnedPages& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink, int num_behind_window) {
  const KvGeometry& geometry = pages.store().geometry();
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    if (!shape.has_pages()) continue;
    const int chunk_slots = SlotsPerChunk(shape, dtype);
    for (int done = geometry.window.Contains(layer) ? num_behind_window : 0; done < piece.count;
         done += chunk_slots) {
      const int count = std::min(chunk_slots, piece.count - done), first = piece.first_slot + done;
      block.resize(count * shape.SlotBytes(dtype));
      pages.store().Gather(pages.Slots(layer, piece.first_token + done, count), dtype,
                           block.data());
      if (dtype == DType::kF16 && geometry.dtype != dtype && HasF16Nan(block)) {
        return Error(absl::StatusCode::kOutOfRange, "layer ", layer,
                     " has a key or a value that f16 cannot hold; export it as bf16 or f32");
      }
      KVRELAY_RETURN_IF_ERROR(sink(layer, {first, first + count}, block));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadState(const PinnedPages& pages, int sequence, BlockSink sink) {
  const KvGeometry& geometry = pages.store().geometry();
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    if (!geometry.ShapeOf(layer).is_recurrent()) continue;
    block.resize(geometry.ShapeOf(layer).recurrent.size_bytes());
    pages.store().Gather(pages.FinalState(layer), DType::kF32, block.data());
    KVRELAY_RETURN_IF_ERROR(sink(layer, {sequence, sequence + 1}, block));
  }
  return absl::OkStatus();
}

absl::Status ReadSequence(const PinnedPages& pages, int num_tokens, BlockSink sink,
                          int num_behind_window) {
  if (num_tokens == 0) return absl::OkStatus();
  KVRELAY_RETURN_IF_ERROR(ReadPiece(pages, {.count = num_tokens}, pages.store().geometry().dtype,
                                    sink, num_behind_window));
  return ReadState(pages, /*sequence=*/0, sink);
}

}  // namespace kvrelay
