#include "common/format/kv_block.h"

#include <algorithm>

namespace kvrelay {

std::array<int64_t, kNumPlanes> PlaneBytes(const LayerShape& shape, DType dtype) {
  if (shape.is_recurrent()) {
    constexpr int64_t kFloatBytes = sizeof(float);
    return {shape.recurrent.conv_floats() * kFloatBytes,
            shape.recurrent.matrix_floats() * kFloatBytes, 0, 0};
  }
  const int64_t elements = int64_t{shape.num_heads} * shape.head_dim * SizeOf(dtype);
  const int64_t scales = shape.num_heads * SizeOfScale(dtype);
  return {elements, elements, scales, scales};
}

std::string SliceBlock(std::string_view block, const LayerShape& shape, DType dtype, int first,
                       int count) {
  const int64_t num_slots = std::ssize(block) / shape.SlotBytes(dtype);
  std::string part;
  part.reserve(count * shape.SlotBytes(dtype));
  for (const int64_t slot_bytes : PlaneBytes(shape, dtype)) {
    part += block.substr(first * slot_bytes, count * slot_bytes);
    block.remove_prefix(num_slots * slot_bytes);
  }
  return part;
}

void ScatterPart(std::string_view block, DType dtype, int first, const KvSlots& target,
                 KvStore& store) {
  const LayerShape shape = store.geometry().ShapeOf(target.layer);
  if (std::ssize(block) == target.count * shape.SlotBytes(dtype)) {
    return store.Scatter(target, dtype, block.data());
  }
  store.Scatter(target, dtype, SliceBlock(block, shape, dtype, first, target.count).data());
}

int SlotsPerChunk(const LayerShape& shape, DType dtype) {
  if (!shape.has_pages()) return 1;
  constexpr int64_t kChunkBytes = 1 << 20;
  constexpr int kStripSlots = 16;
  const int num_slots = static_cast<int>(kChunkBytes / shape.SlotBytes(dtype));
  return num_slots < kStripSlots ? std::max(1, num_slots) : num_slots - num_slots % kStripSlots;
}

}  // namespace kvrelay
