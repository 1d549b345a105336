#include "common/model/self_attention.h"

#include <cmath>

#include "common/base/check.h"

namespace kvrelay {
namespace {

RopeSpec RopeSpecOf(const Rope& rope, int head_dim, int max_context) {
  RopeSpec spec{.frequencies = RopeFrequencies(rope, head_dim),
                .magnitude = static_cast<float>(rope.magnitude),
                .exact_from = max_context};
  if (rope.type == Rope::Type::kLongRope) {
    spec.long_frequencies = RopeFrequencies(rope, head_dim, /*is_long=*/true);
  }
  return spec;
}

float ScoreScaleOf(const AttentionConfig& config) {
  const double dim = config.score_dim > 0 ? config.score_dim : config.head_dim;
  return config.scale_scores ? static_cast<float>(1 / std::sqrt(dim)) : 1;
}

}  // namespace

SelfAttention::SelfAttention(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(model.layers[layer].attention),
      layer_(layer),
      qkv_({.modules = model.names.qkv,
            .group_sizes = {config_.query_size(), config_.key_size(), config_.key_size()},
            .num_inputs = model.hidden_size,
            .has_bias = config_.qkv_bias,
            .transposed = model.names.transposed},
           plan),
      out_({.modules = {model.names.attention_out},
            .group_sizes = {model.hidden_size},
            .num_inputs = config_.query_size(),
            .has_bias = config_.out_bias,
            .transposed = model.names.transposed},
           plan) {
  const ModuleNames& names = model.names;
  if (config_.has_sinks) {
    plan.Add({.tensors = {{"self_attn.sinks", {config_.num_heads}}}, .vector = &sinks_});
  }
  if (config_.qk_norm == HeadNorm::kShared) {
    query_norm_.emplace(model.norm, names.query_norm, config_.head_dim, plan);
    key_norm_.emplace(model.norm, names.key_norm, config_.head_dim, plan);
  } else if (config_.qk_norm == HeadNorm::kPerHead) {
    query_norm_.emplace(model.norm, names.query_norm, config_.head_dim, config_.num_heads, plan);
    key_norm_.emplace(model.norm, names.key_norm, config_.head_dim, config_.num_kv_heads, plan);
  } else if (config_.qk_norm == HeadNorm::kAllHeads) {
    query_norm_.emplace(model.norm, names.query_norm, config_.query_size(), plan);
    key_norm_.emplace(model.norm, names.key_norm, config_.key_size(), plan);
  }
}

std::span<const float> SelfAttention::DownloadSinks(Backend& backend) const {
  return sinks_ ? backend.Download(sinks_->View(1, config_.num_heads)) : std::span<const float>();
}

void SelfAttention::Reserve(Workspace& workspace, int num_rows) const {
  workspace.qkv.Get(num_rows, qkv_.num_outputs());
  workspace.attended.Get(num_rows, config_.query_size());
}

void SelfAttention::StoreKv(Workspace& workspace, const BranchInput& input) const {
  const Rows qkv = workspace.qkv.Get(input.hidden.num_rows, qkv_.num_outputs());
  input.Project(workspace.backend, qkv_, qkv);
  if (config_.qk_norm != HeadNorm::kNone) {
    const Rows queries = qkv.Columns(0, config_.query_size());
    const Rows keys = qkv.Columns(config_.query_size(), config_.key_size());
    workspace.backend.Run(query_norm_->Apply(queries, queries));
    workspace.backend.Run(key_norm_->Apply(keys, keys));
  }
  workspace.attention->RotateAndStore(layer_ - workspace.first_layer, qkv);
}

Rows SelfAttention::Attend(Workspace& workspace, int num_rows) const {
  const Rows qkv = workspace.qkv.Get(num_rows, qkv_.num_outputs());
  const Rows attended = workspace.attended.Get(num_rows, config_.query_size());
  workspace.attention->Attend(layer_ - workspace.first_layer, config_.window,
                              qkv.Columns(0, config_.query_size()), attended);
  return attended;
}

void SelfAttention::Output(Workspace& workspace, Rows attended, WriteMode mode, Rows out) const {
  workspace.backend.Run(out_.Apply(attended, mode, out));
}

AttentionSpec AttentionSpecOf(const DecoderConfig& config) {
  const AttentionConfig& first = config.layers.front().attention;
  AttentionSpec spec{.num_heads = first.num_heads,
                     .num_kv_heads = first.num_kv_heads,
                     .head_dim = first.head_dim,
                     .score_scale = ScoreScaleOf(first),
                     .score_cap = static_cast<float>(first.score_cap),
                     .query_scaling = config.query_scaling};
  if (!config.ropes.empty()) spec.ropes.clear();
  for (const Rope& rope : config.ropes) {
    spec.ropes.push_back(RopeSpecOf(rope, first.head_dim, config.max_context));
  }
  for (const LayerConfig& layer : config.layers) {
    const AttentionConfig& own = layer.attention;
    KVRELAY_CHECK(own.num_heads == first.num_heads && own.num_kv_heads == first.num_kv_heads &&
                  own.head_dim == first.head_dim && own.score_cap == first.score_cap &&
                  ScoreScaleOf(own) == spec.score_scale);
    spec.layer_ropes.push_back(own.rope_index);
  }
  return spec;
}

}  // namespace kvrelay
