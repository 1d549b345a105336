#pragma once

#include <memory>
#include <optional>

#include "common/model/config.h"
#include "common/model/experts.h"
#include "common/model/feed_forward.h"
#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The feed-forward branch of a layer with experts. It joins them to the dense MLP that the layer
// may have beside them, as SharedMlp describes.
class ExpertBranch {
 public:
  // `model` must outlive the module.
  ExpertBranch(const DecoderConfig& model, int layer, WeightPlan& plan);

  const Experts& experts() const { return experts_; }

  // Allocates the scratch memory for passes of up to `num_rows`, apart from the mixer's own.
  void Reserve(Workspace& workspace, int num_rows) const;

  // `input` is the layer's norm of the residual stream. Returns a result of the stream's shape.
  Rows Run(Workspace& workspace, const NormalizeOp& input) const;

 private:
  struct Norms {
    Norms(const DecoderConfig& model, WeightPlan& plan);

    Norm router_in;
    Norm experts_in;
    Norm experts_out;
    Norm shared_out;
  };

  Rows SharedResult(Workspace& workspace, int num_rows) const;
  Rows RunGated(Workspace& workspace, Rows x) const;
  Rows RunShared(Workspace& workspace, const BranchInput& input) const;
  Rows RunNormalized(Workspace& workspace, const NormalizeOp& input) const;

  const int hidden_size_;
  Experts experts_;
  std::optional<FeedForward> shared_;
  std::unique_ptr<Matrix> shared_gate_;  // Only for SharedMlp::kGated.
  std::optional<Norms> norms_;           // Only for SharedMlp::kNormalized.
};

}  // namespace kvrelay
