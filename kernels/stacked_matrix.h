#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kernels/ops.h"

namespace kvrelay {

// The rows of several matrices of one back end, one after another. It joins projections of the same
// input that a checkpoint stores in different encodings, such as Q4_K queries and Q6_K values.
// Only products take one: Backend::Run() multiplies by each part in turn.
class StackedMatrix final : public Matrix {
 public:
  explicit StackedMatrix(std::vector<std::unique_ptr<Matrix>> parts) : parts_(std::move(parts)) {
    for (const std::unique_ptr<Matrix>& part : parts_) {
      num_rows_ += part->num_rows();
      size_bytes_ += part->size_bytes();
    }
  }

  int num_rows() const override { return num_rows_; }
  int num_cols() const override { return parts_.front()->num_cols(); }
  int64_t size_bytes() const override { return size_bytes_; }
  std::span<const std::unique_ptr<Matrix>> parts() const override { return parts_; }

  DType input_type() const override {
    const DType first = parts_.front()->input_type();
    for (const std::unique_ptr<Matrix>& part : parts_) {
      if (part->input_type() != first) return DType::kF32;
    }
    return first;
  }

 private:
  std::vector<std::unique_ptr<Matrix>> parts_;
  int num_rows_ = 0;
  int64_t size_bytes_ = 0;
};

}  // namespace kvrelay
