#pragma once

#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The dense MLP of one layer. It has two steps, Expand() and Output(), because a parallel block
// lets attention write to the residual stream between them.
class FeedForward {
 public:
  // `model` must outlive the module. In a layer with experts, this is the MLP beside them.
  FeedForward(const DecoderConfig& model, int layer, WeightPlan& plan);

  // Allocates the scratch memory for passes of up to `num_rows`.
  void Reserve(Workspace& workspace, int num_rows) const;

  // Projects `input` to the MLP's width: the gate, if there is one, and then the rest.
  Rows Expand(Workspace& workspace, const BranchInput& input) const;

  // Applies the activation to that, and projects it back to the width of the residual stream.
  void Output(Workspace& workspace, Rows expanded, WriteMode mode, Rows out) const;

  // Beside f32, the type that Output() can write.
  DType output_type() const { return out_.output_type(); }

 private:
  const FeedForwardConfig& config_;
  const int size_;
  Linear in_;
  Linear out_;
};

}  // namespace kvrelay
