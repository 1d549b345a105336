#include "common/format/kv_block.h"

#include <algorithm>

namespace kvrelay {

std::array<int64_t, kNumPlanes> PlaneBytes(const KvGeometry& geometry, DType dtype) {
  const int64_t elements = int64_t{geometry.num_heads} * geometry.head_dim * SizeOf(dtype);
  const int64_t scales = geometry.num_heads * SizeOfScale(dtype);
  return {elements, elements, scales, scales};
}

std::string SliceBlock(std::string_view block, const KvGeometry& geometry, DType dtype, int first,
                       int count) {
  const int64_t num_slots = std::ssize(block) / geometry.SlotBytes(dtype);
  std::string part;
  part.reserve(count * geometry.SlotBytes(dtype));
  for (const int64_t slot_bytes : PlaneBytes(geometry, dtype)) {
    part += block.substr(first * slot_bytes, count * slot_bytes);
    block.remove_prefix(num_slots * slot_bytes);
  }
  return part;
}

void ScatterPart(std::string_view block, DType dtype, int first, const KvSlots& target,
                 KvStore& store) {
  if (std::ssize(block) == target.count * store.geometry().SlotBytes(dtype)) {
    return store.Scatter(target, dtype, block.data());
  }
  store.Scatter(target, dtype,
                SliceBlock(block, store.geometry(), dtype, first, target.count).data());
}

int SlotsPerChunk(const KvGeometry& geometry, DType dtype) {
  constexpr int64_t kChunkBytes = 1 << 20;
  constexpr int kStripSlots = 16;
  const int num_slots = static_cast<int>(kChunkBytes / geometry.SlotBytes(dtype));
  return num_slots < kStripSlots ? std::max(1, num_slots) : num_slots - num_slots % kStripSlots;
}

}  // namespace kvrelay
