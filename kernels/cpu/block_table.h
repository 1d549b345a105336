#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/scratch.h"

namespace kvrelay {

// One KV head of one layer of a sequence.
struct KvHead {
  std::span<const PageId> pages;
  int num_slots = 0;  // the sequence's length
  int layer = 0;
  int head = 0;
};

// Presents pages of any size as the blocks that an AttentionTask reads. A block is read in place
// where it can be, and otherwise from a copy, so that no slot past the sequence's end is touched.
// Not thread-safe: each thread has its own.
class BlockTable {
 public:
  // Prepares for sequences of up to `max_slots` in `store`, which must outlive its use.
  void Reserve(const CpuKvStore& store, int padded_dim, int max_slots);

  // Lists the blocks that cover `slots`, whose begin is a multiple of kBlockSlots, as
  // AttentionTask::blocks. Valid until the next call.
  const std::byte* const* List(const KvHead& head, Range slots);

 private:
  const std::byte** ListHalf(const KvHead& head, KvHalf half, Range slots, const std::byte** next);
  const std::byte* CopyBlock(const KvHead& head, KvHalf half, int first_slot);

  const CpuKvStore* store_ = nullptr;
  int padded_dim_ = 0;
  bool keys_in_place_ = false;
  bool values_in_place_ = false;
  Scratch<const std::byte*> blocks_;
  Scratch<std::byte> copies_;
  std::byte* next_copy_ = nullptr;
};

}  // namespace kvrelay
