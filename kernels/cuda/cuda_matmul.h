#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

class CudaMatrix final : public Matrix {
 public:
  CudaMatrix(MatrixView shape, Memory memory) : memory_(std::move(memory)), view_(shape) {
    view_.data = memory_.data();
  }

  int num_rows() const override { return view_.num_rows; }
  int num_cols() const override { return view_.num_cols; }
  int64_t size_bytes() const override { return memory_.size_bytes(); }
  const MatrixView& view() const { return view_; }

 private:
  Memory memory_;
  MatrixView view_;
};

inline const MatrixView& ViewOf(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).view();
}

// The rows of `parts`, one after another, in their type or in f32 if they differ. Sets `shape`.
std::vector<std::byte> StackRows(std::span<const HostMatrix> parts, MatrixView& shape);

// Products, with their scratch memory. One takes two steps: a kernel writes the inputs, in the type
// that the weights need, and Multiply() reads them.
class MatMulRunner {
 public:
  explicit MatMulRunner(const Stream& stream) : stream_(stream), cublas_(stream) {}

  // Reserve() covers the weights that were noted.
  void Note(const MatrixView& weights);
  void Reserve(int num_rows);

  TypedRows Inputs(int num_rows, const MatrixView& weights);
  void Multiply(int num_rows, const Linear& linear, WriteMode mode, Rows out);

 private:
  const Stream& stream_;
  Cublas cublas_;
  int64_t max_input_bytes_ = 0;  // of a row
  int64_t max_slab_bytes_ = 0;
  Scratch inputs_{stream_};
  Scratch slab_{stream_};
};

}  // namespace kvrelay::cuda
