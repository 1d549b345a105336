#include "common/model/delta_net.h"

namespace kvrelay {
namespace {

HeadGroup ValueHeads(const DeltaNetConfig& config) { return {config.num_heads, config.value_dim}; }

// The queries, the keys and the values.
std::vector<HeadGroup> ChannelGroups(const DeltaNetConfig& config) {
  const HeadGroup keys{config.num_key_heads, config.key_dim};
  return {keys, keys, ValueHeads(config)};
}

std::vector<HeadGroup> ProjectedGroups(const DeltaNetConfig& config) {
  std::vector<HeadGroup> groups = ChannelGroups(config);
  groups.insert(groups.end(), {ValueHeads(config), {config.num_heads}, {config.num_heads}});
  return groups;
}

}  // namespace

// Unlike the model's other norms, this module's has no offset.
DeltaNet::DeltaNet(const DecoderConfig& model, int layer, WeightPlan& plan)
    : config_(*model.layers[layer].delta_net),
      layer_(layer),
      in_({.modules = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b",
                       "linear_attn.in_proj_a"},
           .group_sizes = {config_.num_channels(), config_.value_size(), config_.num_heads,
                           config_.num_heads},
           .num_inputs = model.hidden_size,
           .cut = {.rows = ProjectedGroups(config_)}},
          plan),
      norm_({.epsilon = model.norm.epsilon}, "linear_attn.norm", config_.value_dim, plan),
      out_({.modules = {"linear_attn.out_proj"},
            .group_sizes = {model.hidden_size},
            .num_inputs = config_.value_size(),
            .cut = {.cols = {ValueHeads(config_)}}},
           plan) {
  const Shape conv_shape = {config_.num_channels(), 1, config_.conv_width};
  plan.Add({.tensors = {{"linear_attn.conv1d.weight", conv_shape}},
            .vector = &conv_,
            .cut = {.rows = ChannelGroups(config_)}});
  const WeightCut by_head{.rows = {{config_.num_heads}}};
  plan.Add({.tensors = {{"linear_attn.A_log", {config_.num_heads}}},
            .vector = &log_rate_,
            .cut = by_head});
  plan.Add({.tensors = {{"linear_attn.dt_bias", {config_.num_heads}}},
            .vector = &decay_bias_,
            .cut = by_head});
}

Rows DeltaNet::Projected(Workspace& workspace, int num_rows) const {
  return workspace.qkv.Get(num_rows, in_.num_outputs(), in_.output_type());
}

void DeltaNet::Reserve(Workspace& workspace, int num_rows) const {
  Projected(workspace, num_rows);
  workspace.attended.Get(num_rows, config_.value_size());
}

void DeltaNet::Store(Workspace& workspace, const BranchInput& input) const {
  const int num_rows = input.hidden.num_rows, num_channels = config_.num_channels();
  const Rows projected = Projected(workspace, num_rows);
  input.Project(workspace.backend, in_, projected);
  const RecurrentWeights weights{.conv = conv_->View(num_channels, config_.conv_width),
                                 .log_rate = log_rate_->View(1, config_.num_heads),
                                 .decay_bias = decay_bias_->View(1, config_.num_heads)};
  const auto [recurrence, index] = workspace.caches.RecurrenceOf(layer_);
  recurrence.Run(index, weights, projected.Columns(0, num_channels),
                 projected.Columns(num_channels + config_.value_size(), 2 * config_.num_heads),
                 workspace.attended.Get(num_rows, config_.value_size()));
}

Rows DeltaNet::Mix(Workspace& workspace, int num_rows) const {
  const Rows heads = workspace.attended.Get(num_rows, config_.value_size());
  const Rows gates = Projected(workspace, num_rows).Columns(config_.num_channels(), heads.num_cols);
  workspace.backend.Run(norm_.Apply(heads, heads));
  workspace.backend.Run(ActivateOp{Activation::kSilu, gates, heads});
  return gates;
}

void DeltaNet::Output(Workspace& workspace, Rows mixed, WriteMode mode, Rows out) const {
  workspace.backend.Run(out_.Apply(mixed, mode, out));
}

}  // namespace kvrelay
