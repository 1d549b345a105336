// Weights in a device's memory.
#pragma once

#include <memory>
#include <span>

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
  DType input_type() const override { return view_.input_type(); }
  const MatrixView& view() const { return view_; }

 private:
  Memory memory_;
  MatrixView view_;
};

inline const MatrixView& ViewOf(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).view();
}

// The rows of `parts`, one after another.
std::unique_ptr<Matrix> UploadMatrix(std::span<const HostMatrix> parts, const Stream& stream,
                                     Uploader& uploader);
std::unique_ptr<Matrix> UploadMatrix(const QuantizedMatrix& weights, const Stream& stream,
                                     Uploader& uploader);

}  // namespace kvrelay::cuda
