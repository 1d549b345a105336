#pragma once

#include <memory>
#include <vector>

#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The mixture of experts of one layer, with its router. Its tensors have one set of
// names, which TensorNames finds however a checkpoint stores them.
class Experts {
 public:
  // `model` must outlive the module.
  Experts(const DecoderConfig& model, int layer, WeightPlan& plan);
  Experts(Experts&&) = delete;

  // Call this once the weights are loaded.
  ExpertLayer Describe() const;

  // Allocates the scratch memory for passes of up to `num_rows`, apart from the mixer's own.
  void Reserve(Workspace& workspace, int num_rows) const;

  // Returns the router's scores for `x`, [rows, num_experts].
  Rows Score(Workspace& workspace, Rows x) const;

  // Returns the result for `x` of the experts that `scores` choose, [rows, hidden_size].
  Rows Mix(Workspace& workspace, Rows x, Rows scores) const;

 private:
  Rows Result(Workspace& workspace, int num_rows) const;

  const FeedForwardConfig& config_;
  const int layer_;
  const int hidden_size_;
  const bool is_interleaved_;
  std::unique_ptr<Matrix> router_;
  std::vector<std::unique_ptr<Matrix>> in_;   // [expert]
  std::vector<std::unique_ptr<Matrix>> out_;  // [expert]
  // These three are null without biases.
  std::unique_ptr<Buffer> router_bias_;
  std::unique_ptr<Buffer> in_bias_;
  std::unique_ptr<Buffer> out_bias_;
  std::unique_ptr<Buffer> scales_;  // Null unless each expert has a learned factor.
};

}  // namespace kvrelay
