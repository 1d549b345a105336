// Plain descriptions of where tokens lie in the paged KV cache. None of them owns memory.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/tensor.h"

namespace kvrelay {

using PageId = int32_t;

// Names the memory of one sequence's recurrent state, in all layers.
using StateId = int32_t;
inline constexpr StateId kNoState = -1;

// The most rows that a tree of draft tokens may have, its root included.
inline constexpr int kMaxTreeRows = 32;

// The KV slots that one row attends to: its own slot and all earlier ones, except those of other
// branches of a draft tree. Attention treats the visible slots as if they were consecutive, so the
// result is the same as without the other branches.
struct TreeMask {
  int32_t slot = 0;
  uint32_t masked = 0;  // If bit i is set, the slot `slot - 1 - i` is not visible.

  // The number of visible slots.
  constexpr int size() const {
    int count = slot + 1;
    for (uint32_t rest = masked; rest != 0; rest &= rest - 1) --count;
    return count;
  }

  // The number of visible slots that come before the first masked one.
  constexpr int num_in_place() const {
    int count = masked == 0 ? slot + 1 : slot;
    for (uint32_t rest = masked; rest != 0; rest >>= 1) --count;
    return count;
  }

  // Maps an index among the visible slots to the slot.
  constexpr int SlotAt(int index) const {
    if (masked == 0 || index < slot - kMaxTreeRows) return index;
    for (int bit = kMaxTreeRows - 1; bit >= 0; --bit) {
      index += (masked >> bit & 1) != 0 && slot - 1 - bit <= index;
    }
    return index;
  }
};

// How a pool's pages are numbered and laid out.
//
// The paged layout has no extents: page ids run up to the number of pages, and a sequence may hold
// any of them. The contiguous layouts have more ids than pages in use, grouped into extents, and
// each sequence in a forward pass holds consecutive ids. Its KV is then contiguous in virtual
// memory, and attention reads no page table.
struct PoolLayout {
  int num_extents = 0;
  int extent_pages = 0;  // A power of two.
  // If set, each layer of an extent is contiguous by itself. Otherwise the layers are interleaved.
  bool is_by_layer = false;

  bool has_extents() const { return num_extents > 0; }
  int NumIds(int num_pages) const { return has_extents() ? num_extents * extent_pages : num_pages; }
};

// Where the rows of one forward pass lie in the paged KV cache. The lists are in host memory.
// A sequence's rows are the last tokens of its KV, and its page table already covers them.
struct PagedBatch {
  std::span<const int32_t> positions;         // [num_rows] for RoPE; masks go by slot instead
  std::span<const int32_t> qo_indptr;         // [num_sequences + 1] into the rows
  std::span<const int32_t> kv_indptr;         // [num_sequences + 1] into kv_indices
  std::span<const PageId> kv_indices;         // [kv_indptr.back()]
  std::span<const int32_t> kv_last_page_len;  // [num_sequences] each in [1, page_size]

  // The next two lists may be shorter than the batch; later rows then have the value 0.
  // TreeMask::masked of each row. Within a sequence, the rows that mask nothing come first.
  std::span<const uint32_t> tree_masks;
  // 1 for each row that is rotated by RopeSpec::long_frequencies.
  std::span<const uint8_t> long_rows = {};

  uint32_t HiddenFrom(int row) const { return row < std::ssize(tree_masks) ? tree_masks[row] : 0; }
  bool IsLong(int row) const { return row < std::ssize(long_rows) && long_rows[row] != 0; }
};

// Consecutive rows of one sequence, which take its recurrent state from `from` to `to`. The two may
// be the same. Starting from kNoState means starting from zeros, and a run without rows is a copy.
struct StateRun {
  int32_t first_row = 0;
  int32_t num_rows = 0;
  StateId from = kNoState;
  StateId to = kNoState;
};

// The runs of one forward pass, in host memory. Each row is in exactly one. A sequence's runs take
// effect in order, so one may start from the result of an earlier one: that is how a snapshot is
// taken in mid-prompt, and how each draft of a tree starts from its parent. Several sequences may
// start from one state, if no run of the pass writes it.
struct StateBatch {
  // A sequence has at most this many runs more than it has rows.
  static constexpr int kMaxEmptyRuns = 2;

  std::span<const int32_t> run_indptr;  // [num_sequences + 1] into `runs`
  std::span<const StateRun> runs;
};

// Upper bounds on the size of a forward pass, so that memory can be reserved ahead of time.
struct PassLimits {
  int num_rows = 0;
  int num_sequences = 0;  // Also bounds the rows of logits.
  int64_t num_pages = 0;  // The total length of the page tables.
};

// The token slots [first, first + count) of one layer of a sequence.
struct KvSlots {
  std::span<const PageId> pages;  // The sequence's whole page table.
  int layer = 0;
  int first = 0;
  int count = 0;

  std::span<const PageId> TouchedPages(int page_size) const {
    if (count == 0) return {};
    return pages.subspan(first / page_size,
                         (first + count - 1) / page_size - first / page_size + 1);
  }
};

}  // namespace kvrelay
