#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/ops.h"
#include "kernels/quantized.h"
#include "kernels/reference/probe.h"

namespace kvrelay {

// Weights as plain rows of f32.
class ReferenceMatrix final : public Matrix {
 public:
  explicit ReferenceMatrix(std::span<const HostMatrix> parts);
  explicit ReferenceMatrix(const QuantizedMatrix& weights);

  int num_rows() const override { return num_rows_; }
  int num_cols() const override { return num_cols_; }
  int64_t size_bytes() const override { return std::ssize(values_) * sizeof(float); }
  bool is_quantized() const { return is_quantized_; }
  // The input that a column stands for. The columns of quantised weights keep their stored order.
  int InputOf(int col) const { return input_order_.empty() ? col : input_order_[col]; }
  const float* row(int64_t index) const { return values_.data() + index * num_cols_; }

 private:
  int num_rows_ = 0;
  int num_cols_;
  std::vector<float> values_;
  std::vector<int32_t> input_order_;
  bool is_quantized_ = false;
};

// Computes `op` in double precision. Its matrices must be ReferenceMatrix objects.
void RunReferenceOp(const Op& op);

// Runs an example of every op on the probe's back end.
void RunOpExamples(Probe& probe);

}  // namespace kvrelay
