#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace kvrelay {

// Evenly spaced elements, at any alignment.
template <class Byte>
struct Strided {
  Byte* data;
  DType dtype;
  int64_t stride = 1;  // elements from one to the next

  Strided Skip(int64_t count) const {
    return {data + count * stride * SizeOf(dtype), dtype, stride};
  }
  Strided Every(int step) const { return {data, dtype, stride * step}; }
  Strided<const Byte> AsConst() const { return {data, dtype, stride}; }
};

// As Convert(). Touches nothing between the elements.
void CopyStrided(Strided<const std::byte> source, Strided<std::byte> target, int count);

// The sides of a matrix for Transpose16Bit() are multiples of this.
inline constexpr int kTransposeTile = 8;

// Writes the transpose of a matrix of 16-bit elements. Rows lie the given numbers of bytes apart.
void Transpose16Bit(const std::byte* source, int64_t source_row_bytes, int num_rows, int num_cols,
                    std::byte* target, int64_t target_row_bytes);

}  // namespace kvrelay
