#include "decode_service/sessions/read_piece.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "kernels/f16_range.h"

namespace kvrelay {

absl::Status ReadPiece(const PinnedPages& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink) {
  const KvGeometry& geometry = pages.store().geometry();
  const int chunk_slots = SlotsPerChunk(geometry, dtype);
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    for (int done = 0; done < piece.count; done += chunk_slots) {
      const int count = std::min(chunk_slots, piece.count - done), first = piece.first_slot + done;
      block.resize(count * geometry.SlotBytes(dtype));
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

}  // namespace kvrelay
