#pragma once

#include <cstddef>
#include <optional>

#include "kernels/quantized.h"

namespace kvrelay {

// The encoding that holds exactly the same weights in slices of `num_cols` columns, each of which
// starts at a multiple of that. Absent if such a slice would cut through what shares a scale.
std::optional<BlockEncoding> EncodingOfSlices(BlockEncoding encoding, int num_cols);

// Consecutive rows of a quantised matrix, from one of its columns on.
struct QuantizedSlice {
  int first_row = 0;
  int num_rows = 0;
  int first_col = 0;
};

// Copies that part of `from` to the rows from `first_row` on of a matrix of the shape `to`, whose
// bytes are at `data`. Either it has all the columns, or its encoding is from EncodingOfSlices().
void CopySlice(const QuantizedMatrix& from, const QuantizedSlice& slice, const QuantizedMatrix& to,
               int first_row, std::byte* data);

}  // namespace kvrelay
