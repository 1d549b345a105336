#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/scratch.h"

namespace kvrelay {

// One KV head of one layer of a sequence.
struct KvHead {
  std::span<const PageId> pages;
  TreeMask mask;
  int num_slots = 0;  // AttentionPlan::Token describes this and the next.
  int num_in_place = 0;
  int layer = 0;
  int head = 0;
};

// Presents pages of any size as the blocks that an AttentionTask reads. A block is read in place
// where it can be, and otherwise from a copy, so that no slot past the sequence's end is touched.
// The ancestors of a tree's row are copied too, so that they follow the row's history without gaps.
// Not thread-safe: each thread has its own.
class BlockTable {
 public:
  // Prepares for tasks of up to these sizes in `store`, which must outlive its use.
  void Reserve(const CpuKvStore& store, int padded_dim, int max_chunks, int max_segments);

  // Starts a new list.
  void Begin();
  // Appends the blocks of one segment.
  void Add(const KvHead& head, Range slots);
  // AttentionTask::chunks. Valid until the next Begin().
  const ChunkBlocks* Finish();

 private:
  PageId PageAt(const KvHead& head, int index) const {
    return is_contiguous_ ? head.pages[0] + index : head.pages[index];
  }
  void ListHalf(const KvHead& head, KvHalf half, Range slots);
  const std::byte* CopyBlock(const KvHead& head, KvHalf half, int first_slot);

  const CpuKvStore* store_ = nullptr;
  int padded_dim_ = 0;
  int64_t copy_bytes_ = 0;  // from one copied block to the next
  bool is_contiguous_ = false;
  bool keys_in_place_ = false;
  bool values_in_place_ = false;
  Scratch<ChunkBlocks> chunks_;
  Scratch<std::byte> copies_;
  ChunkBlocks* next_chunk_ = nullptr;
  std::byte* next_copy_ = nullptr;
};

}  // namespace kvrelay
