#include "common/model/decoder_layer.h"

namespace kvrelay {
namespace {

// The op that gives a branch its input. The branch runs it, fused with its first product.
NormalizeOp BranchInput(Workspace& workspace, const Norm& norm, Rows hidden) {
  return norm.Apply(hidden, workspace.normalized.Get(hidden.num_rows, hidden.num_cols));
}

// Adds the output of `module` to the residual stream, through `out_norm` if there is one.
template <typename Module>
void AddBranchOutput(Workspace& workspace, const Module& module, Rows x,
                     const std::optional<Norm>& out_norm, Rows hidden) {
  if (!out_norm) return module.Output(workspace, x, WriteMode::kAdd, hidden);
  const Rows result = workspace.normalized.Get(hidden.num_rows, hidden.num_cols);
  module.Output(workspace, x, WriteMode::kOverwrite, result);
  workspace.backend.Run(out_norm->Apply(result, result));
  workspace.backend.Run(ScaleOp{.factor = 1, .x = result, .mode = WriteMode::kAdd, .out = hidden});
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
      attention_norm_(model.norm, model.names.attention_norm, hidden_size_, plan),
      attention_(model, index, plan),
      feed_forward_(model, index, plan) {
  if (block_ != Block::kParallel) {
    feed_forward_norm_.emplace(model.norm, model.names.mlp_norm, hidden_size_, plan);
  }
  if (block_ == Block::kSandwich) {
    attention_out_norm_.emplace(model.norm, model.names.attention_out_norm, hidden_size_, plan);
    feed_forward_out_norm_.emplace(model.norm, model.names.mlp_out_norm, hidden_size_, plan);
  }
}

void DecoderLayer::Reserve(Workspace& workspace, int num_rows) const {
  workspace.normalized.Get(num_rows, hidden_size_);
  attention_.Reserve(workspace, num_rows);
  feed_forward_.Reserve(workspace, num_rows);
}

void DecoderLayer::StoreKv(Workspace& workspace, Rows hidden) const {
  attention_.StoreKv(workspace, BranchInput(workspace, attention_norm_, hidden));
}

Rows DecoderLayer::Finish(Workspace& workspace, Rows hidden,
                          std::span<const int32_t> kept_rows) const {
  Rows attended = attention_.Attend(workspace, hidden.num_rows);
  if (!kept_rows.empty()) {
    hidden = KeepRows(workspace.backend, hidden, kept_rows);
    attended = KeepRows(workspace.backend, attended, kept_rows);
  }
  Rows expanded;
  if (block_ == Block::kParallel) {
    // The feed-forward module must read the stream before attention adds to it.
    expanded = feed_forward_.Expand(workspace, BranchInput(workspace, attention_norm_, hidden));
    AddBranchOutput(workspace, attention_, attended, attention_out_norm_, hidden);
  } else {
    AddBranchOutput(workspace, attention_, attended, attention_out_norm_, hidden);
    expanded = feed_forward_.Expand(workspace, BranchInput(workspace, *feed_forward_norm_, hidden));
  }
  AddBranchOutput(workspace, feed_forward_, expanded, feed_forward_out_norm_, hidden);
  return hidden;
}

}  // namespace kvrelay
