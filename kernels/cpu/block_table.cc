#include "kernels/cpu/block_table.h"

#include <algorithm>
#include <cstring>

namespace kvrelay {

void BlockTable::Reserve(const CpuKvStore& store, int padded_dim, int max_chunks,
                         int max_segments) {
  const KvGeometry& geometry = store.geometry();
  store_ = &store;
  padded_dim_ = padded_dim;
  is_contiguous_ = geometry.layout.has_extents();
  keys_in_place_ = geometry.page_size % kBlockSlots == 0;
  values_in_place_ = keys_in_place_ && geometry.head_dim == padded_dim;

  const int64_t num_blocks = int64_t{max_chunks} * kChunkBlocks;
  // Even a segment that is read in place needs copies: of a last block that is not full, or of a
  // tree's blocks.
  const int64_t num_ends = int64_t{max_segments} * (kMaxTreeRows / kBlockSlots + 1);
  const int64_t num_copies =
      (keys_in_place_ ? num_ends : num_blocks) + (values_in_place_ ? num_ends : num_blocks);
  copy_bytes_ = kBlockSlots * (padded_dim * SizeOf(geometry.dtype) + SizeOfScale(geometry.dtype));
  chunks_.Reserve(max_chunks + 1);
  copies_.Reserve(num_copies * copy_bytes_);
}

void BlockTable::Begin() {
  next_chunk_ = chunks_.data();
  next_copy_ = copies_.data();
}

void BlockTable::Add(const KvHead& head, Range slots) {
  ListHalf(head, KvHalf::kKeys, slots);
  ListHalf(head, KvHalf::kValues, slots);
  next_chunk_ += DivideUp(slots.size(), kChunkSlots);
}

const ChunkBlocks* BlockTable::Finish() {
  *next_chunk_ = next_chunk_[-1];
  return chunks_.data();
}

void BlockTable::ListHalf(const KvHead& head, KvHalf half, Range slots) {
  const KvGeometry& geometry = store_->geometry();
  const int64_t slot_bytes = geometry.HeadBytes(geometry.dtype);
  const bool fits = half == KvHalf::kKeys ? keys_in_place_ : values_in_place_;
  // Keys and scales are read a whole block at a time, values slot by slot.
  const bool is_read_whole = half == KvHalf::kKeys || HasScales(geometry.dtype);
  const bool may_be_partial = !is_read_whole && head.num_in_place == head.num_slots;
  const int num_blocks = DivideUp(slots.size(), kChunkSlots) * kChunkBlocks;
  int page = slots.begin / geometry.page_size;
  const std::byte* block = nullptr;
  for (int b = 0, slot = slots.begin; b < num_blocks; ++b, slot += kBlockSlots) {
    if (slot >= slots.end) {
      // No query sees the rest of the last chunk, so the block before will do.
    } else if (fits && (may_be_partial || slot + kBlockSlots <= head.num_in_place)) {
      if (slot == (page + 1) * geometry.page_size) ++page;
      block = store_->Sheet(PageAt(head, page), head.layer, head.head, half) +
              (slot - page * geometry.page_size) * slot_bytes;
    } else {
      block = CopyBlock(head, half, slot);
    }
    ChunkBlocks& chunk = next_chunk_[b / kChunkBlocks];
    (half == KvHalf::kKeys ? chunk.keys : chunk.values)[b % kChunkBlocks] = block;
  }
}

const std::byte* BlockTable::CopyBlock(const KvHead& head, KvHalf half, int first_slot) {
  const KvGeometry& geometry = store_->geometry();
  const size_t element_bytes = SizeOf(geometry.dtype);
  std::byte* block = next_copy_;
  next_copy_ += copy_bytes_;
  std::memset(block, 0, copy_bytes_);

  const bool is_keys = half == KvHalf::kKeys;
  const int slot_stride = is_keys ? 1 : padded_dim_;
  const int dim_stride = is_keys ? kBlockSlots : 1;
  std::byte* scales =
      block + element_bytes * kBlockSlots * (is_keys ? geometry.head_dim : padded_dim_);
  for (int i = 0; i < std::min(kBlockSlots, head.num_slots - first_slot); ++i) {
    const int slot = head.mask.SlotAt(first_slot + i);
    const HeadView<std::byte> source =
        store_->Slot(PageAt(head, slot / geometry.page_size), slot % geometry.page_size, head.layer,
                     head.head, half);
    CopyHead(source.AsConst(),
             {{block + element_bytes * i * slot_stride, geometry.dtype, dim_stride},
              scales + i * SizeOfScale(geometry.dtype)},
             geometry.head_dim);
  }
  return block;
}

}  // namespace kvrelay
