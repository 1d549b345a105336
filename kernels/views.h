// Non-owning descriptions of the data that a Backend works on.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/dtype.h"

namespace kvrelay {

using PageId = int32_t;

// A matrix [num_rows, num_cols] in host memory, at any alignment, as a checkpoint holds it.
struct HostMatrix {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int num_rows = 0;
  int num_cols = 0;
  bool transposed = false;  // stored as [num_cols, num_rows]
};

// Activations [num_rows, num_cols] in device memory, a row for each token.
struct Rows {
  float* data = nullptr;
  int num_rows = 0;
  int num_cols = 0;
  int64_t stride = 0;  // floats from one row to the next

  float* row(int index) const { return data + index * stride; }
  Rows Columns(int first, int count) const { return {data + first, num_rows, count, stride}; }
};

// A row and those that branch off it, in one sequence of one pass.
inline constexpr int kMaxTreeRows = 32;

// The slots that a row sees: its own and those before it, less those of other branches of a tree.
// Attention takes them as if they were consecutive, so a result does not show where they lay.
struct TreeMask {
  int32_t slot = 0;
  uint32_t hidden = 0;  // bit i stands for the slot that is i + 1 before its own

  // The slots that it sees, and those of them that come before any hidden one.
  constexpr int size() const {
    int count = slot + 1;
    for (uint32_t rest = hidden; rest != 0; rest &= rest - 1) --count;
    return count;
  }
  constexpr int num_in_place() const {
    int count = hidden == 0 ? slot + 1 : slot;
    for (uint32_t rest = hidden; rest != 0; rest >>= 1) --count;
    return count;
  }

  // Where the one with this index among them lies.
  constexpr int SlotAt(int index) const {
    if (hidden == 0 || index < slot - kMaxTreeRows) return index;
    for (int bit = kMaxTreeRows - 1; bit >= 0; --bit) {
      index += (hidden >> bit & 1) != 0 && slot - 1 - bit <= index;
    }
    return index;
  }
};

// How a pool's pages are numbered and laid out.
//
// Without extents, ids are those below the number of pages, and a sequence may have any. With them
// there are more ids than pages in use at one time, and every sequence in a forward pass has
// consecutive ones. It is then contiguous in virtual memory, and attention reads no page table.
struct PoolLayout {
  int num_extents = 0;
  int extent_pages = 0;  // a power of two
  // Whether each layer of an extent is contiguous by itself, or all layers grow together.
  bool is_by_layer = false;

  bool has_extents() const { return num_extents > 0; }
  int NumIds(int num_pages) const { return has_extents() ? num_extents * extent_pages : num_pages; }
};

// Where the rows of one forward pass sit in the paged KV cache. Host memory.
// A sequence's rows are the last tokens of its KV, and its page table already covers them.
struct PagedBatch {
  std::span<const int32_t> positions;         // [num_rows] for RoPE; masks go by slot instead
  std::span<const int32_t> qo_indptr;         // [num_sequences + 1] into the rows
  std::span<const int32_t> kv_indptr;         // [num_sequences + 1] into kv_indices
  std::span<const PageId> kv_indices;         // [kv_indptr.back()]
  std::span<const int32_t> kv_last_page_len;  // [num_sequences] each in [1, page_size]
  // TreeMask::hidden, of some leading rows or none. Rows that hide nothing come first in their
  // sequence.
  std::span<const uint32_t> hidden;
  // Of some leading rows or none: 1 if the row turns by RopeSpec::long_frequencies.
  std::span<const uint8_t> long_rows = {};

  uint32_t HiddenFrom(int row) const { return row < std::ssize(hidden) ? hidden[row] : 0; }
  bool IsLong(int row) const { return row < std::ssize(long_rows) && long_rows[row] != 0; }
};

// The token slots [first, first + count) of one layer of a sequence.
struct KvSlots {
  std::span<const PageId> pages;  // the sequence's page table, from its start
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
