#include "common/model/layer_runner.h"

#include <cmath>

namespace kvrelay {

AttentionSpec AttentionOf(const DecoderConfig& config) {
  AttentionSpec spec{config.num_heads, config.num_kv_heads, config.head_dim};
  const double score_dim = config.score_dim > 0 ? config.score_dim : config.head_dim;
  spec.score_scale = config.scale_scores ? static_cast<float>(1 / std::sqrt(score_dim)) : 1;
  spec.score_cap = static_cast<float>(config.score_cap);
  const auto spec_of = [&](const Rope& rope) {
    RopeSpec result{RopeFrequencies(rope, config.head_dim), static_cast<float>(rope.magnitude),
                    config.max_context};
    if (rope.type == Rope::Type::kLongRope) {
      result.long_frequencies = RopeFrequencies(rope, config.head_dim, /*is_long=*/true);
    }
    return result;
  };
  if (config.rope) spec.ropes = {spec_of(*config.rope)};
  if (config.window_rope) {
    spec.ropes.push_back(spec_of(*config.window_rope));
    for (const int window : config.windows) spec.layer_ropes.push_back(window > 0 ? 1 : 0);
  }
  return spec;
}

LayerRunner::LayerRunner(const DecoderConfig& config, Backend& backend, int first_layer)
    : config_(config),
      backend_(backend),
      first_layer_(first_layer),
      attention_(backend.CreateAttention(FromLayer(AttentionOf(config), first_layer))) {}

void LayerRunner::Reserve(const PassLimits& limits) {
  for (ScratchRows* scratch : {&normalized_, &qkv_, &attended_, &mlp_})
    scratch->Get(limits.num_rows);
  attention_->Reserve(limits);
}

void LayerRunner::StoreKv(int index, const LayerWeights& layer, Rows hidden) {
  const Rows qkv = Project(layer.attention_norm, hidden, layer.qkv, qkv_);
  if (config_.qk_norm != HeadNorm::kNone) {
    const Rows queries = qkv.Columns(0, config_.query_size());
    const Rows keys = qkv.Columns(config_.query_size(), config_.key_size());
    backend_.Normalize(layer.query_norm.View(config_), queries, queries);
    backend_.Normalize(layer.key_norm.View(config_), keys, keys);
  }
  attention_->RotateAndStore(index - first_layer_, qkv);
}

Rows LayerRunner::Finish(int index, const LayerWeights& layer, Rows hidden,
                         std::span<const int32_t> kept_rows) {
  const Rows queries = qkv_.Get(hidden.num_rows).Columns(0, config_.query_size());
  Rows attended = attended_.Get(hidden.num_rows);
  attention_->Attend(index - first_layer_, config_.windows[index], queries, attended);
  if (!kept_rows.empty()) {
    hidden = KeepRows(hidden, kept_rows);
    attended = KeepRows(attended, kept_rows);
  }
  if (config_.block == Block::kParallel) {
    const Rows wide = Project(layer.attention_norm, hidden, layer.mlp_in, mlp_);
    AddAttention(layer, attended, hidden);
    AddMlp(layer, wide, hidden);
  } else {
    AddAttention(layer, attended, hidden);
    AddMlp(layer, Project(layer.mlp_norm, hidden, layer.mlp_in, mlp_), hidden);
  }
  return hidden;
}

Rows LayerRunner::KeepRows(Rows x, std::span<const int32_t> indices) {
  const Rows kept{x.data, static_cast<int>(indices.size()), x.num_cols, x.stride};
  if (kept.num_rows < x.num_rows) backend_.SelectRows(x, indices, kept);
  return kept;
}

Rows LayerRunner::Project(const NormWeights& norm, Rows hidden, const LinearWeights& linear,
                          ScratchRows& scratch) {
  const Rows out = scratch.Get(hidden.num_rows);
  backend_.NormalizeAndMatMul(norm.View(config_), hidden, normalized_.Get(hidden.num_rows),
                              linear.View(), out);
  return out;
}

// `product(mode, out)` is the last product of a branch.
template <typename Product>
void LayerRunner::AddBranch(const NormWeights& out_norm, Rows hidden, Product product) {
  if (config_.block != Block::kSandwich) return product(WriteMode::kAdd, hidden);
  const Rows result = normalized_.Get(hidden.num_rows);
  product(WriteMode::kOverwrite, result);
  backend_.Normalize(out_norm.View(config_), result, result);
  backend_.Scale(1, result, WriteMode::kAdd, hidden);
}

void LayerRunner::AddAttention(const LayerWeights& layer, Rows attended, Rows hidden) {
  const Linear linear = layer.attention_out.View();
  AddBranch(layer.attention_out_norm, hidden, [&](WriteMode mode, Rows out) {
    backend_.MatMul(attended, linear.weights, linear.bias, mode, out);
  });
}

void LayerRunner::AddMlp(const LayerWeights& layer, Rows wide, Rows hidden) {
  const int size = config_.mlp_size;
  AddBranch(layer.mlp_out_norm, hidden, [&](WriteMode mode, Rows out) {
    backend_.ActivateAndMatMul(config_.activation, wide.Columns(0, size),
                               config_.gated_mlp ? wide.Columns(size, size) : Rows{},
                               layer.mlp_out.View(), mode, out);
  });
}

}  // namespace kvrelay
