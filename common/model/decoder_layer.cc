#include "common/model/decoder_layer.h"

namespace kvrelay {
namespace {

BranchInput InputThrough(const std::optional<Norm>& norm, Workspace& workspace, Rows hidden) {
  if (!norm) return {hidden};
  return {hidden, norm->Apply(hidden, workspace.normalized.Get(hidden.num_rows, hidden.num_cols))};
}

// Adds `scale` times the output of `module` to the residual stream, through `out_norm` if there is
// one.
template <typename Module>
void AddBranchOutput(Workspace& workspace, const Module& module, Rows x,
                     const std::optional<Norm>& out_norm, float scale, Rows hidden) {
  if (!out_norm && scale == 1) return module.Output(workspace, x, WriteMode::kAdd, hidden);
  const Rows result = workspace.normalized.Get(hidden.num_rows, hidden.num_cols);
  module.Output(workspace, x, WriteMode::kOverwrite, result);
  if (out_norm) workspace.backend.Run(out_norm->Apply(result, result));
  workspace.backend.Run(ScaleOp{scale, result, WriteMode::kAdd, hidden});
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
      attention_(model, index, plan) {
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
}

void DecoderLayer::Reserve(Workspace& workspace, int num_rows) const {
  workspace.normalized.Get(num_rows, hidden_size_);
  attention_.Reserve(workspace, num_rows);
  if (feed_forward_) feed_forward_->Reserve(workspace, num_rows);
  if (experts_) experts_->Reserve(workspace, num_rows);
}

void DecoderLayer::StoreKv(Workspace& workspace, Rows hidden) const {
  attention_.StoreKv(workspace, InputThrough(attention_norm_, workspace, hidden));
}

Rows DecoderLayer::Finish(Workspace& workspace, Rows hidden,
                          std::span<const int32_t> kept_rows) const {
  Rows attended = attention_.Attend(workspace, hidden.num_rows);
  if (!kept_rows.empty()) {
    hidden = KeepRows(workspace.backend, hidden, kept_rows);
    attended = KeepRows(workspace.backend, attended, kept_rows);
  }
  Rows expanded;
  // In a parallel block, the feed-forward module must read the stream before attention adds to it.
  if (block_ == Block::kParallel) {
    expanded = feed_forward_->Expand(workspace, InputThrough(attention_norm_, workspace, hidden));
  }
  AddBranchOutput(workspace, attention_, attended, attention_out_norm_, residual_scale_, hidden);
  if (experts_) {
    const Rows mixed =
        experts_->Mix(workspace, *InputThrough(feed_forward_norm_, workspace, hidden).norm);
    workspace.backend.Run(ScaleOp{residual_scale_, mixed, WriteMode::kAdd, hidden});
    return hidden;
  }
  if (block_ != Block::kParallel) {
    expanded =
        feed_forward_->Expand(workspace, InputThrough(feed_forward_norm_, workspace, hidden));
  }
  AddBranchOutput(workspace, *feed_forward_, expanded, feed_forward_out_norm_, residual_scale_,
                  hidden);
  return hidden;
}

}  // namespace kvrelay
