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

// Where the rows of one forward pass sit in the paged KV cache. Host memory.
// A sequence's rows are the last tokens of its KV, and its page table already covers them.
struct PagedBatch {
  std::span<const int32_t> positions;         // [num_rows] for RoPE; masks go by slot instead
  std::span<const int32_t> qo_indptr;         // [num_sequences + 1] into the rows
  std::span<const int32_t> kv_indptr;         // [num_sequences + 1] into kv_indices
  std::span<const PageId> kv_indices;         // [kv_indptr.back()]
  std::span<const int32_t> kv_last_page_len;  // [num_sequences] each in [1, page_size]
};

// The token slots [first, first + count) of one layer of a sequence.
struct KvSlots {
  std::span<const PageId> pages;  // the sequence's page table, from its start
  int layer = 0;
  int first = 0;
  int count = 0;
};

}  // namespace kvrelay
