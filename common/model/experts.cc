#include "common/model/experts.h"

#include <string>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {

Experts::Experts(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(model.layers[layer].feed_forward),
      layer_(layer),
      hidden_size_(model.hidden_size),
      is_interleaved_(model.names.interleaved_experts),
      in_(config_.routing.num_experts),
      out_(config_.routing.num_experts) {
  using Kind = WeightRequest::Kind;
  const int num_experts = config_.routing.num_experts;
  const int size = config_.size;
  plan.Add({Kind::kRouter, {{"mlp.gate.weight", {num_experts, hidden_size_}}}, &router_});
  // Ranks divide the width of every expert, so they all have the same work whatever is chosen.
  const std::vector<HeadGroup> in_groups =
      is_interleaved_ ? std::vector<HeadGroup>{{size, 2}} : std::vector<HeadGroup>{{size}, {size}};
  const WeightCut in_cut{.rows = in_groups}, out_cut{.cols = {{size}}};
  for (int i = 0; i < num_experts; ++i) {
    const std::string expert = Cat("mlp.experts.", i);
    const auto add = [&](std::vector<WantedTensor> tensors, const WeightCut& cut,
                         std::unique_ptr<Matrix>& matrix) {
      plan.Add({.kind = Kind::kProjection,
                .tensors = std::move(tensors),
                .matrix = &matrix,
                .transposed = is_interleaved_,
                .is_expert = true,
                .cut = cut});
    };
    if (is_interleaved_) {
      add({{expert + ".gate_up_proj.weight", {hidden_size_, 2 * size}}}, in_cut, in_[i]);
      add({{expert + ".down_proj.weight", {size, hidden_size_}}}, out_cut, out_[i]);
    } else {
      add({{expert + ".gate_proj.weight", {size, hidden_size_}},
           {expert + ".up_proj.weight", {size, hidden_size_}}},
          in_cut, in_[i]);
      add({{expert + ".down_proj.weight", {hidden_size_, size}}}, out_cut, out_[i]);
    }
  }
  if (config_.shared == SharedMlp::kNormalized) {
    plan.Add({.tensors = {{"router.per_expert_scale", {num_experts}}},
              .vector = &scales_,
              .is_expert = true});
  }
  if (!config_.has_bias) return;
  plan.Add({.tensors = {{"mlp.gate.bias", {num_experts}}}, .vector = &router_bias_});
  plan.Add({.tensors = {{"mlp.experts.gate_up_proj_bias", {num_experts, 2 * size}}},
            .vector = &in_bias_,
            .is_expert = true,
            .cut = {.cols = in_groups}});
  plan.Add({.tensors = {{"mlp.experts.down_proj_bias", {num_experts, hidden_size_}}},
            .vector = &out_bias_,
            .is_expert = true,
            .cut = {.is_added_once = true}});
}

ExpertLayer Experts::Describe() const {
  ExpertLayer layer{config_.routing, config_.activation};
  for (const std::unique_ptr<Matrix>& matrix : in_) layer.in.push_back(matrix.get());
  for (const std::unique_ptr<Matrix>& matrix : out_) layer.out.push_back(matrix.get());
  layer.is_interleaved = is_interleaved_;
  layer.scales = VectorOrAbsent(scales_, config_.routing.num_experts);
  if (config_.has_bias) {
    layer.in_bias = in_bias_->View(config_.routing.num_experts, 2 * config_.size);
    layer.out_bias = out_bias_->View(config_.routing.num_experts, hidden_size_);
  }
  return layer;
}

Rows Experts::Result(Workspace& workspace, int num_rows) const {
  return workspace.expanded.Get(num_rows, hidden_size_,
                                workspace.BranchType(out_.front()->output_type()));
}

void Experts::Reserve(Workspace& workspace, int num_rows) const {
  workspace.expert_scores.Get(num_rows, config_.routing.num_experts);
  Result(workspace, num_rows);
}

Rows Experts::Score(Workspace& workspace, Rows x) const {
  const Rows scores = workspace.expert_scores.Get(x.num_rows, config_.routing.num_experts);
  const Rows bias = VectorOrAbsent(router_bias_, scores.num_cols);
  workspace.backend.Run(MatMulOp{.x = x, .weights = router_.get(), .bias = bias, .out = scores});
  return scores;
}

Rows Experts::Mix(Workspace& workspace, Rows x, Rows scores) const {
  const Rows result = Result(workspace, x.num_rows);
  workspace.experts->Mix(layer_ - workspace.first_layer, x, scores, result);
  return result;
}

}  // namespace kvrelay
