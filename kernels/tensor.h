// Non-owning views of the two-dimensional tensors that a Backend works on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace kvrelay {

// A tensor [num_rows, num_cols] in device memory. Activations have a row for each token, and a
// vector such as a bias is a single row. The default value stands for an absent tensor.
struct Rows {
  void* data = nullptr;
  int num_rows = 0;
  int num_cols = 0;
  int64_t stride = 0;  // Elements from the start of one row to the start of the next.
  DType dtype = DType::kF32;

  constexpr bool is_absent() const { return data == nullptr; }

  // The start of a row. `T` must be the C++ type of `dtype`.
  template <typename T = float>
  constexpr T* row(int index) const {
    return static_cast<T*>(data) + index * stride;
  }

  // Views of some consecutive rows, and of some consecutive columns.
  Rows Slice(int first, int count) const {
    return {Address(first * stride), count, num_cols, stride, dtype};
  }
  Rows Columns(int first, int count) const {
    return {Address(first), num_rows, count, stride, dtype};
  }

 private:
  void* Address(int64_t element) const {
    return static_cast<std::byte*>(data) + element * static_cast<int64_t>(SizeOf(dtype));
  }
};

// A matrix [num_rows, num_cols] in host memory, at any alignment, as a checkpoint holds it.
struct HostMatrix {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int num_rows = 0;
  int num_cols = 0;
  bool transposed = false;  // If set, the matrix is stored as [num_cols, num_rows].
};

}  // namespace kvrelay
