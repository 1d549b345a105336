#include "common/model/feed_forward.h"

#include <vector>

namespace kvrelay {

FeedForward::FeedForward(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(model.layers[layer].feed_forward),
      size_(config_.has_experts() ? config_.shared_size : config_.size),
      in_({.modules = model.names.mlp_in,
           .group_sizes = std::vector<int>(config_.is_gated ? 2 : 1, size_),
           .num_inputs = model.hidden_size,
           .has_bias = config_.has_bias,
           .transposed = model.names.transposed,
           .cut = {.rows = std::vector<HeadGroup>(config_.is_gated ? 2 : 1, {size_})}},
          plan),
      out_({.modules = {model.names.mlp_out},
            .group_sizes = {model.hidden_size},
            .num_inputs = size_,
            .has_bias = config_.has_bias,
            .transposed = model.names.transposed,
            .cut = {.cols = {{size_}}}},
           plan) {}

void FeedForward::Reserve(Workspace& workspace, int num_rows) const {
  workspace.expanded.Get(num_rows, in_.num_outputs(), in_.output_type());
}

Rows FeedForward::Expand(Workspace& workspace, const BranchInput& input) const {
  const Rows expanded =
      workspace.expanded.Get(input.hidden.num_rows, in_.num_outputs(), in_.output_type());
  input.Project(workspace.backend, in_, expanded);
  return expanded;
}

void FeedForward::Output(Workspace& workspace, Rows expanded, WriteMode mode, Rows out) const {
  const ActivateOp activate{
      .activation = config_.activation,
      .x = expanded.Columns(0, size_),
      .multiplier = config_.is_gated ? expanded.Columns(size_, size_) : Rows{}};
  workspace.backend.RunFused(activate, out_.Apply(activate.x, mode, out));
}

}  // namespace kvrelay
