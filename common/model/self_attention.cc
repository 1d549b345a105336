#include "common/model/self_attention.h"

namespace kvrelay {
namespace {

HeadGroup QueryHeads(const AttentionConfig& config) { return {config.num_heads, config.head_dim}; }

HeadGroup KvHeads(const AttentionConfig& config) {
  return {config.num_kv_heads, config.head_dim, /*may_be_copied=*/true};
}

Linear::Config FirstProjection(const DecoderConfig& model, const AttentionConfig& attention) {
  Linear::Config config{
      .modules = model.names.qkv,
      .group_sizes = {attention.query_size(), attention.key_size(), attention.key_size()},
      .num_inputs = model.hidden_size,
      .has_bias = attention.qkv_bias,
      .transposed = model.names.transposed,
      .cut = {.rows = {QueryHeads(attention), KvHeads(attention), KvHeads(attention)}}};
  if (attention.is_gated) {
    config.group_sizes.front() *= 2;
    config.alternating_rows = attention.head_dim;
  }
  if (attention.kv_source || attention.values_from_keys) {
    config.modules.resize(attention.kv_source ? 1 : 2);
    config.group_sizes.resize(config.modules.size());
    config.cut.rows.resize(config.modules.size());
  }
  if (attention.is_gated) config.cut.rows.push_back(QueryHeads(attention));
  return config;
}

}  // namespace

SelfAttention::SelfAttention(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(model.layers[layer].attention),
      layer_(layer),
      epsilon_(static_cast<float>(model.norm.epsilon)),
      qkv_(FirstProjection(model, config_), plan),
      out_({.modules = {model.names.attention_out},
            .group_sizes = {model.hidden_size},
            .num_inputs = config_.query_size(),
            .has_bias = config_.out_bias,
            .transposed = model.names.transposed,
            .cut = {.cols = {QueryHeads(config_)}}},
           plan) {
  const ModuleNames& names = model.names;
  if (config_.has_sinks) {
    plan.Add({.tensors = {{"self_attn.sinks", {config_.num_heads}}},
              .vector = &sinks_,
              .cut = {.rows = {{config_.num_heads}}}});
  }
  if (config_.qk_norm == HeadNorm::kShared) {
    query_norm_.emplace(model.norm, names.query_norm, config_.head_dim, plan);
    if (!config_.kv_source) key_norm_.emplace(model.norm, names.key_norm, config_.head_dim, plan);
  } else if (config_.qk_norm == HeadNorm::kPerHead) {
    query_norm_.emplace(model.norm, names.query_norm, QueryHeads(config_), plan);
    key_norm_.emplace(model.norm, names.key_norm, KvHeads(config_), plan);
  } else if (config_.qk_norm == HeadNorm::kAllHeads) {
    query_norm_.emplace(model.norm, names.query_norm, config_.query_size(), plan);
    key_norm_.emplace(model.norm, names.key_norm, config_.key_size(), plan);
  }
}

std::span<const float> SelfAttention::DownloadSinks(Backend& backend) const {
  return sinks_ ? backend.Download(sinks_->View(1, config_.num_heads)) : std::span<const float>();
}

Rows SelfAttention::Projected(Workspace& workspace, int num_rows) const {
  const bool derives_values = config_.values_from_keys && !config_.kv_source;
  return workspace.qkv.Get(num_rows, derives_values ? config_.qkv_size() : qkv_.num_outputs(),
                           qkv_.output_type());
}

// Attention writes the very type that the output projection reads, so no kernel has to convert it.
// Even f16 adds no risk of overflow, as the projection would round the same values to it. That does
// not hold if a gate is yet to shrink them.
Rows SelfAttention::Attended(Workspace& workspace, int num_rows) const {
  return workspace.attended.Get(num_rows, config_.query_size(),
                                config_.is_gated ? out_.output_type() : out_.input_type());
}

void SelfAttention::Reserve(Workspace& workspace, int num_rows) const {
  Projected(workspace, num_rows);
  Attended(workspace, num_rows);
}

void SelfAttention::Store(Workspace& workspace, const BranchInput& input) const {
  Backend& backend = workspace.backend;
  const auto [attention, index] = workspace.caches.AttentionOf(layer_);
  const Rows projected = Projected(workspace, input.hidden.num_rows);
  input.Project(backend, qkv_, projected.Columns(0, qkv_.num_outputs()));
  const Rows queries = projected.Columns(0, config_.query_size());
  if (query_norm_) backend.Run(query_norm_->Apply(queries, queries));
  if (config_.kv_source) return attention.RotateQueries(index, queries);

  const Rows keys = projected.Columns(queries.num_cols, config_.key_size());
  const Rows values = projected.Columns(queries.num_cols + keys.num_cols, keys.num_cols);
  // This comes before the keys' norm, which overwrites what it may read.
  if (config_.normalizes_values) {
    backend.Run(NormalizeOp{.epsilon = epsilon_,
                            .weight = workspace.ones->View(1, config_.head_dim),
                            .x = config_.values_from_keys ? keys : values,
                            .out = values});
  }
  if (key_norm_) backend.Run(key_norm_->Apply(keys, keys));
  attention.RotateAndStore(index, projected.Columns(0, config_.qkv_size()));
}

Rows SelfAttention::Mix(Workspace& workspace, int num_rows) const {
  const auto [attention, index] = workspace.caches.AttentionOf(layer_);
  const int size = config_.query_size();
  const Rows projected = Projected(workspace, num_rows);
  const Rows attended = Attended(workspace, num_rows);
  attention.Attend(index, config_.window, projected.Columns(0, size), attended);
  if (config_.is_gated) {
    workspace.backend.Run(GateOp{attended, projected.Columns(config_.qkv_size(), size)});
  }
  return attended;
}

void SelfAttention::Output(Workspace& workspace, Rows mixed, WriteMode mode, Rows out) const {
  workspace.backend.Run(out_.Apply(mixed, mode, out));
}

}  // namespace kvrelay
