#include "common/model/expert_branch.h"

#include <cmath>

namespace kvrelay {

ExpertBranch::Norms::Norms(const DecoderConfig& model, WeightPlan& plan)
    : router_in(model.norm, "router.norm", model.hidden_size, plan),
      experts_in(model.norm, "pre_feedforward_layernorm_2", model.hidden_size, plan),
      experts_out(model.norm, "post_feedforward_layernorm_2", model.hidden_size, plan),
      shared_out(model.norm, "post_feedforward_layernorm_1", model.hidden_size, plan) {}

ExpertBranch::ExpertBranch(const DecoderConfig& model, int layer, WeightPlan& plan)
    : hidden_size_(model.hidden_size), experts_(model, layer, plan) {
  const SharedMlp shared = model.layers[layer].feed_forward.shared;
  if (shared != SharedMlp::kNone) shared_.emplace(model, layer, plan);
  if (shared == SharedMlp::kNormalized) norms_.emplace(model, plan);
  if (shared == SharedMlp::kGated) {
    plan.Add({WeightRequest::Kind::kRouter,
              {{"mlp.shared_expert_gate.weight", {1, hidden_size_}}},
              &shared_gate_});
  }
}

Rows ExpertBranch::SharedResult(Workspace& workspace, int num_rows) const {
  return workspace.shared.Get(num_rows, hidden_size_, workspace.BranchType(shared_->output_type()));
}

void ExpertBranch::Reserve(Workspace& workspace, int num_rows) const {
  experts_.Reserve(workspace, num_rows);
  if (!shared_) return;
  shared_->Reserve(workspace, num_rows);
  SharedResult(workspace, num_rows);
}

// The dense MLP always goes first, because the experts leave their result in its scratch memory.
Rows ExpertBranch::Run(Workspace& workspace, const NormalizeOp& input) const {
  if (norms_) return RunNormalized(workspace, input);
  const Rows x = input.out;
  workspace.backend.Run(input);  // It is not fused with a product, as several read it.
  const Rows result =
      shared_ ? RunGated(workspace, x) : experts_.Mix(workspace, x, experts_.Score(workspace, x));
  workspace.SumOverRanks(result);
  return result;
}

Rows ExpertBranch::RunGated(Workspace& workspace, Rows x) const {
  Backend& backend = workspace.backend;
  const Rows result = RunShared(workspace, {x});
  const Rows gates = workspace.expert_scores.Get(x.num_rows, 1);
  backend.Run(MatMulOp{.x = x, .weights = shared_gate_.get(), .out = gates});
  backend.Run(GateOp{result, gates});
  const Rows mixed = experts_.Mix(workspace, x, experts_.Score(workspace, x));
  backend.Run(ScaleOp{1, mixed, WriteMode::kAdd, result});
  return result;
}

Rows ExpertBranch::RunShared(Workspace& workspace, const BranchInput& input) const {
  const Rows result = SharedResult(workspace, input.hidden.num_rows);
  shared_->Output(workspace, shared_->Expand(workspace, input), WriteMode::kOverwrite, result);
  return result;
}

Rows ExpertBranch::RunNormalized(Workspace& workspace, const NormalizeOp& input) const {
  Backend& backend = workspace.backend;
  const Rows hidden = input.x, x = input.out;
  const Rows result = RunShared(workspace, {hidden, input});
  workspace.SumOverRanks(result);
  backend.Run(norms_->shared_out.Apply(result, result));

  backend.Run(norms_->router_in.Apply(hidden, x));
  const Rows scores = experts_.Score(workspace, x);
  const auto score_scale = static_cast<float>(1 / std::sqrt(hidden_size_));
  backend.Run(ScaleOp{score_scale, scores, WriteMode::kOverwrite, scores});

  backend.Run(norms_->experts_in.Apply(hidden, x));
  const Rows mixed = experts_.Mix(workspace, x, scores);
  workspace.SumOverRanks(mixed);
  backend.Run(norms_->experts_out.Apply(mixed, mixed));
  backend.Run(ScaleOp{1, mixed, WriteMode::kAdd, result});
  return result;
}

}  // namespace kvrelay
