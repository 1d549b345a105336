#include "common/kv/kv_block.h"

#include <algorithm>
#include <string>

namespace kvrelay {

std::array<int64_t, kNumPlanes> PlaneBytes(const KvGeometry& geometry, DType dtype) {
  const int64_t elements = int64_t{geometry.num_heads} * geometry.head_dim * SizeOf(dtype);
  const int64_t scales = geometry.num_heads * SizeOfScale(dtype);
  return {elements, elements, scales, scales};
}

void ScatterPart(std::string_view block, DType dtype, int first, const KvSlots& target,
                 KvStore& store) {
  const int64_t num_slots = std::ssize(block) / store.geometry().SlotBytes(dtype);
  if (target.count == num_slots) return store.Scatter(target, dtype, block.data());
  std::string part;
  for (const int64_t slot_bytes : PlaneBytes(store.geometry(), dtype)) {
    part += block.substr(first * slot_bytes, target.count * slot_bytes);
    block.remove_prefix(num_slots * slot_bytes);
  }
  store.Scatter(target, dtype, part.data());
}

int SlotsPerChunk(const KvGeometry& geometry, DType dtype) {
  constexpr int64_t kChunkBytes = 1 << 20;
  constexpr int kStripSlots = 16;
  const int num_slots = static_cast<int>(kChunkBytes / geometry.SlotBytes(dtype));
  return num_slots < kStripSlots ? std::max(1, num_slots) : num_slots - num_slots % kStripSlots;
}

}  // namespace kvrelay
