#include "common/model/experts.h"

#include <string>

#include "common/base/status.h"

namespace kvrelay {

Experts::Experts(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(model.layers[layer].feed_forward),
      layer_(layer),
      hidden_size_(model.hidden_size),
      in_(config_.routing.num_experts),
      out_(config_.routing.num_experts) {
  using Kind = WeightRequest::Kind;
  const int num_experts = config_.routing.num_experts;
  const Shape wide = {config_.size, hidden_size_}, narrow = {hidden_size_, config_.size};
  plan.Add({Kind::kRouter, {{"mlp.gate.weight", {num_experts, hidden_size_}}}, &router_});
  for (int i = 0; i < num_experts; ++i) {
    const std::string expert = Cat("mlp.experts.", i);
    plan.Add({.kind = Kind::kProjection,
              .tensors = {{expert + ".gate_proj.weight", wide}, {expert + ".up_proj.weight", wide}},
              .matrix = &in_[i],
              .is_expert = true});
    plan.Add({.kind = Kind::kProjection,
              .tensors = {{expert + ".down_proj.weight", narrow}},
              .matrix = &out_[i],
              .is_expert = true});
  }
}

ExpertLayer Experts::Describe() const {
  ExpertLayer layer{config_.routing, config_.activation};
  for (const std::unique_ptr<Matrix>& matrix : in_) layer.in.push_back(matrix.get());
  for (const std::unique_ptr<Matrix>& matrix : out_) layer.out.push_back(matrix.get());
  return layer;
}

void Experts::Reserve(Workspace& workspace, int num_rows) const {
  workspace.expert_scores.Get(num_rows, config_.routing.num_experts);
  workspace.expanded.Get(num_rows, hidden_size_);
}

Rows Experts::Mix(Workspace& workspace, const NormalizeOp& input) const {
  const Rows x = input.out;
  const Rows scores = workspace.expert_scores.Get(x.num_rows, config_.routing.num_experts);
  const Rows result = workspace.expanded.Get(x.num_rows, hidden_size_);
  workspace.backend.Run(input);  // It is not fused with the product, as the experts read it too.
  workspace.backend.Run(MatMulOp{.x = x, .weights = router_.get(), .out = scores});
  workspace.experts->Mix(layer_ - workspace.first_layer, x, scores, result);
  return result;
}

}  // namespace kvrelay
