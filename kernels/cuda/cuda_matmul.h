#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

class CudaMatrix final : public Matrix {
 public:
  CudaMatrix(MatrixView shape, DeviceMemory memory) : memory_(std::move(memory)), view_(shape) {
    view_.data = memory_.data();
  }

  int num_rows() const override { return view_.num_rows; }
  int num_cols() const override { return view_.num_cols; }
  int64_t size_bytes() const override { return memory_.size_bytes(); }
  const MatrixView& view() const { return view_; }

 private:
  DeviceMemory memory_;
  MatrixView view_;
};

// The rows of `parts`, one after another, in their type or in f32 if they differ. Sets `shape`.
std::vector<std::byte> StackRows(std::span<const HostMatrix> parts, MatrixView& shape);

// Backend::MatMul(), with its scratch memory.
class MatMulRunner {
 public:
  explicit MatMulRunner(const Stream& stream) : stream_(stream), cublas_(stream) {}

  void Run(Rows x, const MatrixView& weights, const float* bias, WriteMode mode, Rows out);

 private:
  const Stream& stream_;
  Cublas cublas_;
  DeviceMemory narrow_x_;
  DeviceMemory slab_;
};

}  // namespace kvrelay::cuda
