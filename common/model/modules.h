// The smallest modules of a decoder. A module asks for its weights in its constructor, owns them
// once they are loaded, and turns them into ops. None of these can be copied or moved.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/model/config.h"
#include "common/model/weight_plan.h"
#include "kernels/backend.h"

namespace kvrelay {

// A linear layer: out = x · weightsᵀ + bias.
class Linear {
 public:
  struct Config {
    // The outputs come in groups, such as queries, keys and values. The checkpoint has either a
    // module for each group, or a single one for all.
    std::vector<std::string> modules;
    std::vector<int> group_sizes;
    int num_inputs = 0;
    bool has_bias = false;
    bool transposed = false;
    int alternating_rows = 0;  // See WeightRequest.
    // If it cuts the inputs, each rank's result is a part of a sum.
    WeightCut cut = {};
  };

  Linear(Config config, WeightPlan& plan);
  Linear(Linear&&) = delete;

  int num_outputs() const { return num_outputs_; }
  // These two are as in Matrix. Call them once the weights are loaded.
  DType input_type() const { return matrix_->input_type(); }
  DType output_type() const { return matrix_->output_type(); }
  MatMulOp Apply(Rows x, WriteMode mode, Rows out) const;

 private:
  const int num_outputs_;
  std::unique_ptr<Matrix> matrix_;
  std::unique_ptr<Buffer> bias_;
};

// An RMS norm or a layer norm of each group of `size` columns.
class Norm {
 public:
  // All groups share the weights of `module`.
  Norm(const NormConfig& config, const std::string& module, int size, WeightPlan& plan);
  // Head i has the weights of "<module>.<i>", and no bias.
  Norm(const NormConfig& config, const std::string& module, HeadGroup heads, WeightPlan& plan);
  Norm(Norm&&) = delete;

  // `out` may be `x`.
  NormalizeOp Apply(Rows x, Rows out) const;

 private:
  const NormConfig config_;
  const int size_;
  const int num_weight_rows_ = 1;
  std::unique_ptr<Buffer> weight_;
  std::unique_ptr<Buffer> bias_;
};

// What a branch of a layer reads: the residual stream, through a norm if there is one.
struct BranchInput {
  Rows hidden;
  std::optional<NormalizeOp> norm;

  // Writes the product of this input with `linear` to `out`.
  void Project(Backend& backend, const Linear& linear, Rows out) const;
};

// A view of a bias or another vector that a model may lack.
inline Rows VectorOrAbsent(const std::unique_ptr<Buffer>& buffer, int size) {
  return buffer ? buffer->View(1, size) : Rows{};
}

}  // namespace kvrelay
