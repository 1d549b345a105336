#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/product_launches.h"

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

// The shape of the rows of `parts`, one after another.
MatrixView StackedShape(std::span<const HostMatrix> parts);

// The weights of `part`, row after row. They are put in `transposed` unless they are already
// stored that way.
std::span<const std::byte> RowsOf(const HostMatrix& part, std::vector<std::byte>& transposed);

// Runs matrix products, and owns their scratch memory. A product takes two steps: some kernel
// writes its input to Inputs(), in the type that the weights need, and then Multiply() reads that.
class MatMulRunner {
 public:
  MatMulRunner(const Stream& stream, int num_processors)
      : stream_(stream),
        num_tiled_blocks_(kTiledBlocksPerProcessor * num_processors),
        cublas_(stream) {}

  // Reserve() allocates enough for products with all the weights that were passed to Note().
  void Note(const MatrixView& weights);
  void Reserve(int num_rows);

  // The columns past those of op.x are padding, which must be filled with zeros.
  Rows Inputs(const MatMulOp& op);
  void Multiply(const MatMulOp& op);

 private:
  const Stream& stream_;
  const int num_tiled_blocks_;  // That many run at a time.
  Cublas cublas_;
  int64_t max_input_bytes_ = 0;  // of a row
  int64_t max_scratch_bytes_ = 0;
  Scratch inputs_{stream_};
  Scratch scratch_{stream_};  // For a slab, or for the sums of a tiled product.
};

}  // namespace kvrelay::cuda
