#include "common/model/gguf/tensor_map.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "common/base/status.h"
#include "common/model/gguf/config_json.h"
#include "common/model/gguf/metadata.h"

namespace kvrelay::gguf {
namespace {

// The names of a layer's modules, and of some single tensors, that no architecture spells
// otherwise.
constexpr std::pair<std::string_view, std::string_view> kFixedNames[] = {
    {"attn_gate", "linear_attn.in_proj_z"},
    {"attn_sinks.weight", "self_attn.sinks"},
    {"ffn_down_exps.bias", "mlp.experts.down_proj_bias"},
    {"ffn_down_exps.scale", "router.per_expert_scale"},
    {"ffn_gate_inp.scale", "router.norm.weight"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"inp_gate", "per_layer_input_gate"},
    {"layer_output_scale.weight", "layer_scalar"},
    {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
    {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
    {"post_norm", "post_per_layer_input_norm"},
    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
    {"proj", "per_layer_projection"},
    {"ssm_a", "linear_attn.A_log"},
    {"ssm_alpha", "linear_attn.in_proj_a"},
    {"ssm_beta", "linear_attn.in_proj_b"},
    {"ssm_conv1d", "linear_attn.conv1d"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj"},
};

using Renames = std::map<std::string_view, std::string>;

// Renames a whole name if it is listed, or else its module. The result is empty if neither is.
std::string Renamed(const Renames& renames, const std::string& name) {
  if (const auto whole = renames.find(name); whole != renames.end()) return whole->second;
  const size_t dot = std::min(name.rfind('.'), name.size());
  const auto module = renames.find(name.substr(0, dot));
  return module == renames.end() || module->second.empty() ? "" : module->second + name.substr(dot);
}

Renames ModelRenames(const ModuleNames& names) {
  return {{"token_embd", names.token_embedding},
          {"position_embd", names.position_embedding},
          {"output_norm", names.final_norm},
          {"output", names.head},
          {"per_layer_token_embd", "embed_tokens_per_layer"},
          {"per_layer_model_proj", "per_layer_model_projection"},
          {"per_layer_proj_norm", "per_layer_projection_norm"}};
}

Renames LayerRenames(const ModuleNames& names) {
  const std::string gate = names.mlp_in.size() > 1 ? names.mlp_in.front() : "";
  Renames renames = {{"attn_norm", names.attention_norm},
                     {"attn_q_norm", names.query_norm},
                     {"attn_k_norm", names.key_norm},
                     {"attn_q", names.qkv[0]},
                     {"attn_k", names.qkv[1]},
                     {"attn_v", names.qkv[2]},
                     {"attn_qkv", "linear_attn.in_proj_qkv"},  // In attention, it is cut in three.
                     {"attn_output", names.attention_out},
                     {"post_attention_norm",
                      names.attention_out_norm.empty() ? names.mlp_norm : names.attention_out_norm},
                     {"ffn_norm", names.mlp_norm},
                     {"ffn_gate", gate},
                     {"ffn_gate_shexp", gate},
                     {"ffn_up", names.mlp_in.back()},
                     {"ffn_up_shexp", names.mlp_in.back()},
                     {"ffn_down", names.mlp_out},
                     {"ffn_down_shexp", names.mlp_out},
                     {"post_ffw_norm", names.mlp_out_norm}};
  renames.insert(std::begin(kFixedNames), std::end(kFixedNames));
  return renames;
}

MappedTensor RowsOf(MappedTensor tensor, int64_t first, int64_t count) {
  tensor.bytes = tensor.bytes.substr(first * tensor.row_bytes(), count * tensor.row_bytes());
  tensor.shape.front() = count;
  return tensor;
}

// One element along the first of at least two dimensions.
MappedTensor SliceOf(const MappedTensor& tensor, int64_t index) {
  MappedTensor slice = RowsOf(tensor, index, 1);
  slice.shape.erase(slice.shape.begin());
  return slice;
}

// Empty unless the tensor holds floats.
std::vector<float> FloatsOf(const MappedTensor& tensor) {
  if (!tensor.type->float_type) return {};
  std::vector<float> values(tensor.bytes.size() / tensor.type->unit_bytes);
  Convert(tensor.bytes.data(), *tensor.type->float_type, values.data(), DType::kF32, values.size());
  return values;
}

void SetBytes(std::string bytes, MappedTensor& tensor) {
  tensor.computed = std::make_shared<const std::string>(std::move(bytes));
  tensor.bytes = *tensor.computed;
}

// Within each run of a * b * size places from `first` on, what lies at [i of a][j of b] is taken
// from [j][i], in pieces of `size`.
std::vector<int32_t> Transposing(int count, int first, int a, int b, int size) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int place = first; place < count; ++place) {
    const int within = (place - first) % (a * b * size), piece = within / size;
    order[place] += (piece % b * a + piece / b - piece) * size;
  }
  return order;
}

class TensorMapper {
 public:
  TensorMapper(const Header& header, const DecoderConfig& config)
      : header_(header),
        config_(config),
        model_renames_(ModelRenames(config.names)),
        layer_renames_(LayerRenames(config.names)),
        has_interleaved_rope_(HasInterleavedRope(header)),
        num_blocks_(SettingsUnder(header, ArchitectureOf(header) + ".", "").Int("block_count", 0)) {
  }

  absl::StatusOr<TensorMap> Map() {
    for (const auto& [name, stored] : header_.tensors) {
      source_name_ = name;
      const MappedTensor tensor{stored.type, stored.shape, stored.bytes};
      const size_t dot = name.find('.', kLayerPrefix.size());
      if (!name.starts_with(kLayerPrefix) || dot == std::string::npos ||
          !absl::SimpleAtoi(name.substr(kLayerPrefix.size(), dot - kLayerPrefix.size()), &layer_) ||
          layer_ < 0 || layer_ >= num_blocks_) {
        Put(Renamed(model_renames_, name), tensor);
      } else if (layer_ < config_.num_layers()) {
        AddToLayer(name.substr(dot + 1), tensor);
      }
    }
    KVRELAY_RETURN_IF_ERROR(status_);
    return std::move(map_);
  }

 private:
  static constexpr std::string_view kLayerPrefix = "blk.";

  const LayerConfig& layer() const { return config_.layers[layer_]; }

  // Without a name, the tensor keeps the file's.
  void Put(const std::string& name, MappedTensor tensor) {
    if (map_.emplace(name.empty() ? source_name_ : name, std::move(tensor)).second) return;
    status_.Update(InvalidArgument("there are two tensors for ", name, "; one is ", source_name_));
  }

  void PutInLayer(const std::string& name, MappedTensor tensor) {
    Put(name.empty() ? "" : Cat(config_.names.layers, ".", layer_, ".", name), std::move(tensor));
  }

  void AddToLayer(const std::string& name, MappedTensor tensor) {
    const size_t dot = std::min(name.rfind('.'), name.size());
    const std::string module = name.substr(0, dot), ending = name.substr(dot);
    if (module == "attn_qkv" && !layer().delta_net) return AddFusedQkv(ending, tensor);
    if (name.ends_with("_exps.weight")) return AddExperts(module, tensor);
    if (name == "ffn_gate_exps.bias" || name == "ffn_up_exps.bias") return AddExpertBias(name);
    const bool is_head_norm = module == "attn_q_norm" || module == "attn_k_norm";
    if (is_head_norm && layer().attention.qk_norm == HeadNorm::kPerHead &&
        tensor.shape.size() == 2 && tensor.shape[0] <= layer().attention.num_heads) {
      for (int64_t head = 0; head < tensor.shape[0]; ++head) {
        PutInLayer(Cat(layer_renames_.at(module), ".", head, ending), SliceOf(tensor, head));
      }
      return;
    }
    if (module == "ffn_gate_inp_shexp" && tensor.shape.size() == 1) {
      tensor.shape.insert(tensor.shape.begin(), 1);
    }
    if (has_interleaved_rope_ && (module == "attn_q" || module == "attn_k")) {
      const int head_dim = layer().attention.head_dim;
      if (tensor.shape[0] % head_dim == 0 && tensor.shape[0] <= layer().attention.query_size()) {
        tensor.row_order = Transposing(static_cast<int>(tensor.shape[0]), 0, 2, head_dim / 2, 1);
      }
    }
    if (layer().delta_net) RestoreDeltaNet(module, *layer().delta_net, tensor);
    PutInLayer(Renamed(layer_renames_, name), std::move(tensor));
  }

  void AddFusedQkv(const std::string& ending, const MappedTensor& tensor) {
    const AttentionConfig& attention = layer().attention;
    const int64_t key_size = attention.key_size();
    const int64_t query_size = int64_t{attention.is_gated ? 2 : 1} * attention.query_size();
    if (tensor.shape[0] != query_size + 2 * key_size) {
      return status_.Update(InvalidArgument("tensor ", source_name_, " has ", tensor.shape[0],
                                            " rows, but its heads need ",
                                            query_size + 2 * key_size));
    }
    AddToLayer("attn_q" + ending, RowsOf(tensor, 0, query_size));
    AddToLayer("attn_k" + ending, RowsOf(tensor, query_size, key_size));
    AddToLayer("attn_v" + ending, RowsOf(tensor, query_size + key_size, key_size));
  }

  void AddExperts(const std::string& module, const MappedTensor& stack) {
    std::vector<std::string_view> parts;
    if (module == "ffn_gate_exps" || module == "ffn_gate_up_exps") parts.emplace_back("gate_proj");
    if (module == "ffn_up_exps" || module == "ffn_gate_up_exps") parts.emplace_back("up_proj");
    if (module == "ffn_down_exps") parts.emplace_back("down_proj");
    const int num_experts = layer().feed_forward.routing.num_experts, num_parts = std::ssize(parts);
    if (parts.empty()) return Put("", stack);
    if (stack.shape.size() != 3 || stack.shape[0] != num_experts ||
        stack.shape[1] % num_parts != 0) {
      return status_.Update(InvalidArgument("tensor ", source_name_, " has the shape ",
                                            FormatShape(stack.shape), ", which is not that of ",
                                            num_experts, " experts"));
    }
    const int64_t num_rows = stack.shape[1] / num_parts;
    for (int expert = 0; expert < num_experts; ++expert) {
      for (int part = 0; part < num_parts; ++part) {
        PutInLayer(Cat("mlp.experts.", expert, ".", parts[part], ".weight"),
                   RowsOf(SliceOf(stack, expert), part * num_rows, num_rows));
      }
    }
  }

  // A decoder has one bias for each expert's gate and up projections together.
  void AddExpertBias(const std::string& name) {
    const auto find = [&](std::string_view part) {
      const auto found =
          header_.tensors.find(Cat(kLayerPrefix, layer_, ".ffn_", part, "_exps.bias"));
      return found == header_.tensors.end() ? nullptr : &found->second;
    };
    const Tensor *gate = find("gate"), *up = find("up");
    if (!gate || !up || gate->type != up->type || gate->shape != up->shape ||
        up->shape.size() != 2) {
      return status_.Update(
          InvalidArgument("tensor ", source_name_, " needs a partner of its type and shape"));
    }
    if (name == "ffn_up_exps.bias") return;
    const size_t row_bytes = gate->bytes.size() / gate->shape[0];
    std::string bytes;
    for (size_t first = 0; first < gate->bytes.size(); first += row_bytes) {
      bytes.append(gate->bytes.substr(first, row_bytes)).append(up->bytes.substr(first, row_bytes));
    }
    MappedTensor both{gate->type, {gate->shape[0], 2 * gate->shape[1]}};
    SetBytes(std::move(bytes), both);
    PutInLayer("mlp.experts.gate_up_proj_bias", std::move(both));
  }

  // The converter orders the value heads by their place within a key head's group, and not by key
  // head. It also stores -exp(A_log), and drops the convolution's middle dimension.
  void RestoreDeltaNet(const std::string& module, const DeltaNetConfig& net, MappedTensor& tensor) {
    const int num_keys = net.num_key_heads, num_sharing = net.num_heads / num_keys;
    const auto reorder_rows = [&](int count, int size) {
      if (tensor.shape[0] != count || num_sharing == 1) return;
      tensor.row_order =
          Transposing(count, count - net.num_heads * size, num_keys, num_sharing, size);
    };
    if (module == "attn_qkv" || module == "ssm_conv1d")
      reorder_rows(net.num_channels(), net.value_dim);
    if (module == "attn_gate") reorder_rows(net.value_size(), net.value_dim);
    if (module == "ssm_alpha" || module == "ssm_beta" || module == "ssm_a" || module == "ssm_dt") {
      reorder_rows(net.num_heads, 1);
    }
    if (module == "ssm_out" && num_sharing > 1 && tensor.shape.size() == 2 &&
        tensor.shape[1] == net.value_size()) {
      tensor.input_order = Transposing(net.value_size(), 0, num_sharing, num_keys, net.value_dim);
    }
    if (module == "ssm_conv1d" && tensor.shape.size() == 2) {
      tensor.shape.insert(tensor.shape.begin() + 1, 1);
    }
    if (module == "ssm_a" && tensor.type->float_type) {
      std::vector<float> values = FloatsOf(tensor);
      if (!std::ranges::all_of(values, [](float value) { return value <= 0; })) {
        status_.Update(InvalidArgument("tensor ", source_name_, " must hold no positive rate"));
      }
      for (float& value : values) value = static_cast<float>(std::log(-double{value}));
      tensor.type = &kF32Type;
      SetBytes({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)},
               tensor);
    }
  }

  const Header& header_;
  const DecoderConfig& config_;
  const Renames model_renames_;
  const Renames layer_renames_;
  const bool has_interleaved_rope_;
  const int num_blocks_;  // The decoder's layers, and then any that it does not use.
  TensorMap map_;
  absl::Status status_;
  // Of the tensor that is being mapped.
  std::string source_name_;
  int layer_ = 0;
};

// Moves a tensor with a factor for each of RoPE's frequencies from `map` to `factors`.
absl::Status TakeRopeFactors(const std::string& name, size_t count, TensorMap& map,
                             std::vector<double>& factors) {
  const auto node = map.extract(name);
  const std::vector<float> values = node ? FloatsOf(node.mapped()) : std::vector<float>();
  const auto is_sound = [](float value) { return std::isfinite(value) && value >= 1e-6; };
  if (values.size() != count || !std::ranges::all_of(values, is_sound)) {
    return InvalidArgument("tensor ", name, " must hold a positive float for each of ", count,
                           " frequencies");
  }
  factors.assign(values.begin(), values.end());
  return absl::OkStatus();
}

absl::Status TakeRopeTensors(TensorMap& map, DecoderConfig& config) {
  const auto user = std::ranges::find_if(config.layers, [](const LayerConfig& layer) {
    return !layer.delta_net && layer.attention.rope_index == 0;
  });
  if (config.ropes.empty() || user == config.layers.end()) return absl::OkStatus();
  Rope& rope = config.ropes.front();
  const size_t count = RopeFrequencies(rope, user->attention.head_dim).size();
  if (rope.type == Rope::Type::kLongRope) {
    KVRELAY_RETURN_IF_ERROR(
        TakeRopeFactors("rope_factors_short.weight", count, map, rope.short_factors));
    return TakeRopeFactors("rope_factors_long.weight", count, map, rope.long_factors);
  }
  if (!map.contains("rope_freqs.weight")) return absl::OkStatus();
  return TakeRopeFactors("rope_freqs.weight", count, map, rope.divisors);
}

}  // namespace

absl::StatusOr<TensorMap> MapTensors(const Header& header, DecoderConfig& config) {
  config.norm.offset = 0;  // The converter has added it.
  ModuleNames& names = config.names;
  names.aliases.clear();
  names.transposed = names.interleaved_experts = false;
  if (names.qkv.size() == 1)
    names.qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  KVRELAY_ASSIGN_OR_RETURN(TensorMap map, TensorMapper(header, config).Map());
  KVRELAY_RETURN_IF_ERROR(TakeRopeTensors(map, config));
  return map;
}

}  // namespace kvrelay::gguf
