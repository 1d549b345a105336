#include "common/model/decoder_layer.h"

#include "common/model/delta_net.h"
#include "common/model/self_attention.h"

namespace kvrelay {
namespace {

std::unique_ptr<TokenMixer> CreateMixer(const DecoderConfig& model, int layer, WeightPlan& plan) {
  if (model.layers[layer].delta_net) return std::make_unique<DeltaNet>(model, layer, plan);
  return std::make_unique<SelfAttention>(model, layer, plan);
}

BranchInput InputThrough(const std::optional<Norm>& norm, Workspace& workspace, Rows hidden) {
  if (!norm) return {hidden};
  return {hidden, norm->Apply(hidden, workspace.normalized.Get(hidden.num_rows, hidden.num_cols))};
}

// Adds `scale` times `result` to the residual stream, through `out_norm` if there is one.
void AddResult(Backend& backend, Rows result, const std::optional<Norm>& out_norm, float scale,
               Rows hidden) {
  if (out_norm) backend.Run(out_norm->Apply(result, result));
  backend.Run(ScaleOp{scale, result, WriteMode::kAdd, hidden});
}

// The same for the output of `module`.
template <typename Module>
void AddBranchOutput(Workspace& workspace, const Module& module, Rows x,
                     const std::optional<Norm>& out_norm, float scale, Rows hidden) {
  if (!out_norm && scale == 1 && workspace.collectives == nullptr) {
    return module.Output(workspace, x, WriteMode::kAdd, hidden);
  }
  const Rows result = workspace.normalized.Get(hidden.num_rows, hidden.num_cols,
                                               workspace.BranchType(module.output_type()));
  module.Output(workspace, x, WriteMode::kOverwrite, result);
  workspace.SumOverRanks(result);
  AddResult(workspace.backend, result, out_norm, scale, hidden);
}

Rows KeepRows(Backend& backend, Rows x, std::span<const int32_t> indices) {
  const Rows kept = x.Slice(0, static_cast<int>(indices.size()));
  if (kept.num_rows < x.num_rows) backend.Run(SelectRowsOp{x, indices, kept});
  return kept;
}

}  // namespace

DecoderLayer::DecoderLayer(const DecoderConfig& model, int index, WeightPlan& plan)
    : block_(model.layers[index].block),
      hidden_size_(model.hidden_size),
      residual_scale_(static_cast<float>(model.residual_scale)),
      mixer_(CreateMixer(model, index, plan)) {
  if (model.layers[index].feed_forward.has_experts()) {
    experts_.emplace(model, index, plan);
  } else {
    feed_forward_.emplace(model, index, plan);
  }
  if (block_ != Block::kPostNorm) {
    attention_norm_.emplace(model.norm, model.names.attention_norm, hidden_size_, plan);
  }
  if (block_ == Block::kSerial || block_ == Block::kSandwich) {
    feed_forward_norm_.emplace(model.norm, model.names.mlp_norm, hidden_size_, plan);
  }
  if (block_ == Block::kSandwich || block_ == Block::kPostNorm) {
    attention_out_norm_.emplace(model.norm, model.names.attention_out_norm, hidden_size_, plan);
    feed_forward_out_norm_.emplace(model.norm, model.names.mlp_out_norm, hidden_size_, plan);
  }
  if (model.layer_inputs.size > 0) input_branch_.emplace(model, index, plan);
  if (model.layers[index].has_scalar) {
    plan.Add({.tensors = {{"layer_scalar", {1}}}, .host_vector = &scalar_});
  }
}

void DecoderLayer::Reserve(Workspace& workspace, int num_rows) const {
  workspace.normalized.Get(num_rows, hidden_size_);
  mixer_->Reserve(workspace, num_rows);
  if (feed_forward_) feed_forward_->Reserve(workspace, num_rows);
  if (experts_) experts_->Reserve(workspace, num_rows);
  if (input_branch_) input_branch_->Reserve(workspace, num_rows);
}

void DecoderLayer::Store(Workspace& workspace, Rows stream) const {
  mixer_->Store(workspace,
                InputThrough(attention_norm_, workspace, stream.Columns(0, hidden_size_)));
}

Rows DecoderLayer::Finish(Workspace& workspace, Rows stream,
                          std::span<const int32_t> kept_rows) const {
  Rows mixed = mixer_->Mix(workspace, stream.num_rows);
  if (!kept_rows.empty()) {
    stream = KeepRows(workspace.backend, stream, kept_rows);
    mixed = KeepRows(workspace.backend, mixed, kept_rows);
  }
  const Rows hidden = stream.Columns(0, hidden_size_);
  AddBranches(workspace, mixed, hidden);
  if (input_branch_) input_branch_->Add(workspace, stream);
  if (!scalar_.empty() && scalar_.front() != 1) {
    workspace.backend.Run(ScaleOp{scalar_.front(), hidden, WriteMode::kOverwrite, hidden});
  }
  return hidden;
}

void DecoderLayer::AddBranches(Workspace& workspace, Rows mixed, Rows hidden) const {
  Rows expanded;
  // In a parallel block, the feed-forward module must read the stream before attention adds to it.
  if (block_ == Block::kParallel) {
    expanded = feed_forward_->Expand(workspace, InputThrough(attention_norm_, workspace, hidden));
  }
  AddBranchOutput(workspace, *mixer_, mixed, attention_out_norm_, residual_scale_, hidden);
  if (experts_) {
    const Rows result =
        experts_->Run(workspace, *InputThrough(feed_forward_norm_, workspace, hidden).norm);
    return AddResult(workspace.backend, result, feed_forward_out_norm_, residual_scale_, hidden);
  }
  if (block_ != Block::kParallel) {
    expanded =
        feed_forward_->Expand(workspace, InputThrough(feed_forward_norm_, workspace, hidden));
  }
  AddBranchOutput(workspace, *feed_forward_, expanded, feed_forward_out_norm_, residual_scale_,
                  hidden);
}

}  // namespace kvrelay
