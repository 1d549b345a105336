#include "common/model/gguf/config_json.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/model/families/llama_family.h"
#include "common/model/gguf/metadata.h"

namespace kvrelay::gguf {
namespace {

constexpr std::string_view kWindowKey = "attention.sliding_window";
constexpr std::string_view kOriginalKey = "rope.scaling.original_context_length";
constexpr double kMaxNumber = 1e30;

// What the file does not say is taken as llama.cpp takes it, or is told by which tensors there are.
class ConfigMaker {
 public:
  ConfigMaker(const Header& header, Settings keys) : header_(header), keys_(std::move(keys)) {}

  absl::StatusOr<Json> Make(std::string_view model_type, void (ConfigMaker::*add_own)()) {
    config_["model_type"] = model_type;
    AddSizes();
    AddRope();
    if (add_own != nullptr) (this->*add_own)();
    KVRELAY_RETURN_IF_ERROR(keys_.status());
    return std::move(config_);
  }

  // Each of these adds what one architecture has of its own.

  void Llama() {
    if (keys_.Int("expert_count", 0, 0) == 0) return;
    config_["model_type"] = "mixtral";
    AddExperts();
  }

  void Granite() {
    const auto factor = [&](std::string_view key, double fallback) {
      const double value = Number(key, 0);
      return value == 0 ? fallback : value;
    };
    config_["attention_multiplier"] = factor("attention.scale", 1 / std::sqrt(head_dim_));
    config_["embedding_multiplier"] = factor("embedding_scale", 1);
    config_["residual_multiplier"] = factor("residual_scale", 1);
    config_["logits_scaling"] = factor("logit_scale", 1);
    if (!keys_.Flag("rope.scaling.finetuned", true)) {
      keys_.RefuseUnsupported("rope.scaling.finetuned", "Granite without RoPE is not supported");
    }
    if (config_["model_type"] == "granitemoe") AddExperts();
  }

  void Mistral3() {
    config_["sliding_window"] = nullptr;
    const double beta = Number("attention.temperature_scale", 0);
    if (beta == 0) return;
    config_["model_type"] = "ministral3";
    config_["rope_parameters"]["llama_4_scaling_beta"] = beta;
  }

  void Qwen3Moe() {
    AddExperts();
    config_["norm_topk_prob"] = true;
    for (int layer = 0; layer < num_layers_; ++layer) {
      if (Has(layer, "ffn_up.weight")) config_["mlp_only_layers"].push_back(layer);
    }
  }

  void Qwen35() {
    const int num_heads = Required("ssm.time_step_rank");
    config_["linear_conv_kernel_dim"] = Required("ssm.conv_kernel");
    config_["linear_key_head_dim"] = Required("ssm.state_size");
    config_["linear_num_key_heads"] = Required("ssm.group_count");
    config_["linear_num_value_heads"] = num_heads;
    config_["linear_value_head_dim"] = Required("ssm.inner_size") / num_heads;
    for (int layer = 0; layer < num_layers_; ++layer) {
      config_["layer_types"].push_back(Has(layer, "ssm_a") ? "linear_attention" : "full_attention");
    }
    if (config_["model_type"] != "qwen3_5_moe_text") return;
    AddExperts();
    config_["shared_expert_intermediate_size"] = Required("expert_shared_feed_forward_length");
  }

  void Gemma2() {
    AddGemmaScoreScale(/*layers_of_27b=*/46);
    AddWindows(/*period=*/2, kUsualWindow);
    config_["attn_logit_softcapping"] = Cap("attn_logit_softcapping", 50);
    config_["final_logit_softcapping"] = Cap("final_logit_softcapping", 30);
  }

  void Gemma3() {
    AddGemmaScoreScale(/*layers_of_27b=*/62);
    AddWindows(/*period=*/6, /*default_window=*/0);
    AddSlidingRope(/*default_theta=*/1e4);
    config_["final_logit_softcapping"] = Cap("final_logit_softcapping", 0);
  }

  void Gemma4() {
    const std::vector<int> slides = AddWindows(/*period=*/6, /*default_window=*/0);
    AddSlidingRope(/*default_theta=*/1e4);
    config_["final_logit_softcapping"] = Cap("final_logit_softcapping", 0);
    const std::vector<int> kv_heads = ByLayer("attention.head_count_kv", 1);
    const int sliding_head_dim = Required("attention.key_length_swa");
    for (int layer = 0; layer < num_layers_; ++layer) {
      config_["per_layer_config"][Cat(layer)] = {
          {"head_dim", slides[layer] ? sliding_head_dim : head_dim_},
          {"num_key_value_heads", kv_heads[layer]}};
      if (Has(layer, "attn_k.weight") && !Has(layer, "attn_v.weight")) {
        config_["attention_k_eq_v"] = true;
      }
    }
    for (const auto& [key, size] : {std::pair("rope.dimension_count", head_dim_),
                                    std::pair("rope.dimension_count_swa", sliding_head_dim)}) {
      if (keys_.Int(key, size) != size) keys_.RefuseUnsupported(key, Cat("a head has ", size));
    }
    config_["num_kv_shared_layers"] = keys_.Int("attention.shared_kv_layers", 0, 0);
    const std::vector<int> mlp_sizes = ByLayer("feed_forward_length", 1);
    config_["use_double_wide_mlp"] = mlp_sizes.back() != mlp_sizes.front();
    config_["hidden_size_per_layer_input"] = keys_.Int("embedding_length_per_layer_input", 0, 0);
    config_["vocab_size_per_layer_input"] = RowsOf("per_layer_token_embd.weight");
    if (keys_.Int("expert_count", 0, 0) == 0) return;
    AddExperts();
    config_["enable_moe_block"] = true;
    config_["top_k_experts"] = config_["num_experts_per_tok"];
  }

  void GptOss() {
    AddExperts();
    AddWindows(/*period=*/2, /*default_window=*/128);
    // GGUF has no key for this, and every release sets it.
    config_["rope_parameters"]["truncate"] = false;
  }

  void Olmo2() {
    if (keys_.Int(kWindowKey, 0, 0) == 0) return;
    config_["model_type"] = "olmo3";
    AddWindows(/*period=*/4, /*default_window=*/0);
    AddSlidingRope(config_["rope_parameters"]["rope_theta"]);
  }

  void Phi2() {
    config_["qk_layernorm"] = Has(0, "attn_q_norm.weight");
    config_["intermediate_size"] = RowsOf("blk.0.ffn_up.weight");  // The converter only guesses it.
  }

  void Phi3() {
    if (const int window = keys_.Int(kWindowKey, 0, 0)) config_["sliding_window"] = window;
  }

  void StableLm() {
    config_["use_qkv_bias"] = Has(0, "attn_q.bias") || Has(0, "attn_qkv.bias");
    config_["qk_layernorm"] = Has(0, "attn_q_norm.weight");
    // The converter's key for this is true if the config left it out, which means false.
    config_["use_parallel_residual"] = !Has(0, "ffn_norm.weight");
  }

  void Gpt2() {
    config_["max_position_embeddings"] = RowsOf("position_embd.weight");
    config_["n_inner"] = RowsOf("blk.0.ffn_up.weight");
    config_["layer_norm_epsilon"] = config_["layer_norm_eps"];
  }

 private:
  bool Has(int layer, std::string_view name) const {
    return header_.tensors.contains(Cat("blk.", layer, ".", name));
  }

  // Null if there is no such tensor. The loader reports that, if the tensor is needed.
  Json RowsOf(std::string_view name) const {
    const auto found = header_.tensors.find(name);
    return found == header_.tensors.end() ? Json() : Json(found->second.shape.front());
  }

  int Required(std::string_view key, int max = Settings::kMaxInt) {
    if (!keys_.Has(key)) keys_.Refuse(key, "this architecture needs it");
    return keys_.Int(key, 1, 1, max);
  }

  double Number(std::string_view key, double fallback) {
    return keys_.Number(key, fallback, 0, kMaxNumber);
  }

  Json Cap(std::string_view key, double fallback) {
    const double cap = Number(key, fallback);
    return cap == 0 ? Json() : Json(cap);
  }

  // Some keys have one value, or one for each layer.
  std::vector<int> ByLayer(std::string_view key, int fallback) {
    std::vector<int> values = keys_.Ints(key);
    if (values.size() > 1 && std::ssize(values) < num_layers_) {
      keys_.Refuse(key, Cat("there are ", num_layers_, " layers"));
    }
    const int filler = values.empty() ? fallback : values.front();
    values.resize(num_layers_, filler);
    return values;
  }

  void AddSizes() {
    // Layers that predict further tokens come last, and are not used.
    const int num_blocks = Required("block_count", kMaxLayers);
    num_layers_ = num_blocks - keys_.Int("nextn_predict_layers", 0, 0, num_blocks - 1);
    const int hidden_size = Required("embedding_length");
    const int num_heads = Required("attention.head_count", kMaxHeads);
    head_dim_ = keys_.Int("attention.key_length", std::max(1, hidden_size / num_heads));
    config_["num_hidden_layers"] = num_layers_;
    config_["hidden_size"] = hidden_size;
    config_["num_attention_heads"] = num_heads;
    config_["num_key_value_heads"] = ByLayer("attention.head_count_kv", num_heads).front();
    config_["head_dim"] = head_dim_;
    // A model in which every layer has experts may give no size here, or 0.
    config_["intermediate_size"] = std::max(1, ByLayer("feed_forward_length", 1).front());
    config_["max_position_embeddings"] = Required("context_length");
    config_["vocab_size"] = RowsOf("token_embd.weight");
    config_["tie_word_embeddings"] = !header_.tensors.contains("output.weight");
    config_["attention_bias"] = false;
    for (int layer = 0; layer < num_layers_; ++layer) {
      if (Has(layer, "attn_output.bias")) config_["attention_bias"] = true;
    }
    config_["mlp_bias"] = Has(0, "ffn_down.bias");
    config_["is_causal"] = keys_.Flag("attention.causal", true);

    constexpr std::string_view kRms = "attention.layer_norm_rms_epsilon";
    constexpr std::string_view kLayer = "attention.layer_norm_epsilon";
    if (!keys_.Has(kRms) && !keys_.Has(kLayer)) keys_.Refuse(kRms, "a norm needs its epsilon");
    config_["rms_norm_eps"] = Number(kRms, Number(kLayer, 0));
    config_["layer_norm_eps"] = Number(kLayer, Number(kRms, 0));
  }

  void AddRope() {
    Json& rope = config_["rope_parameters"];
    rope = {{"rope_type", "default"}, {"rope_theta", Number("rope.freq_base", 1e4)}};
    const int dim = keys_.Int("rope.dimension_count", head_dim_, 1, head_dim_);
    // The half keeps the product with the head's size from being rounded down.
    rope["partial_rotary_factor"] = dim == head_dim_ ? 1 : (dim + 0.5) / head_dim_;
    const int original = keys_.Int(kOriginalKey, config_["max_position_embeddings"]);
    const double magnitude = Number("rope.scaling.attn_factor", 1);
    const double factor = Number("rope.scaling.factor", Number("rope.scale_linear", 0));
    const std::string type = keys_.Text("rope.scaling.type", "linear");

    if (header_.tensors.contains("rope_factors_long.weight")) {
      const std::vector<int> ones(std::min(dim, kMaxHeadDim) / 2, 1);
      rope.update({{"rope_type", "longrope"}, {"short_factor", ones}, {"long_factor", ones}});
      rope["attention_factor"] = magnitude;
      config_["original_max_position_embeddings"] = original;
      return;
    }
    if (magnitude != 1) keys_.RefuseUnsupported("rope.scaling.attn_factor", "only LongRoPE has it");
    if (type == "yarn") {
      AddYarn(factor == 0 ? 1 : factor, original, rope);
    } else if (type == "linear" && factor != 0) {
      rope.update({{"rope_type", "linear"}, {"factor", factor}});
    } else if (type != "linear" && type != "none") {
      keys_.RefuseUnsupported(
          "rope.scaling.type",
          "the types are none, linear, yarn, and longrope with its two tensors");
    }
  }

  // Like llama.cpp, this ignores yarn_attn_factor. The converter fills it from either of two keys,
  // of which one replaces YaRN's own magnitude and the other means nothing to transformers.
  void AddYarn(double factor, int original, Json& rope) {
    rope.update({{"rope_type", "yarn"}, {"factor", factor}, {"mscale", 1}});
    rope["original_max_position_embeddings"] = original;
    for (const auto& [name, key] : {std::pair("beta_fast", "rope.scaling.yarn_beta_fast"),
                                    {"beta_slow", "rope.scaling.yarn_beta_slow"},
                                    {"mscale_all_dim", "rope.scaling.yarn_log_multiplier"}}) {
      if (keys_.Has(key)) rope[name] = Number(key, 0);
    }
  }

  // The RoPE so far becomes that of the layers with full attention.
  void AddSlidingRope(double default_theta) {
    Json& rope = config_["rope_parameters"];
    const Json sliding = {{"rope_type", "default"},
                          {"rope_theta", Number("rope.freq_base_swa", default_theta)}};
    rope = Json{{"full_attention", rope}, {"sliding_attention", sliding}};
  }

  // Returns whether each layer slides. The pattern is a list of that, or else a period.
  std::vector<int> AddWindows(int period, int default_window) {
    constexpr std::string_view kPatternKey = "attention.sliding_window_pattern";
    const int window = keys_.Int(kWindowKey, default_window, 0);
    config_["sliding_window"] = window > 0 ? Json(window) : Json();
    const bool is_list = keys_.Ints(kPatternKey).size() > 1;
    std::vector<int> slides = ByLayer(kPatternKey, period);
    for (int layer = 0; layer < num_layers_; ++layer) {
      int& own = slides[layer];
      own = window > 0 && (is_list ? own != 0 : own <= 0 || (layer + 1) % own != 0);
      config_["layer_types"].push_back(own ? "sliding_attention" : "full_attention");
    }
    return slides;
  }

  void AddExperts() {
    config_["num_experts"] = Required("expert_count");
    config_["num_experts_per_tok"] = Required("expert_used_count");
    config_["moe_intermediate_size"] =
        keys_.Int("expert_feed_forward_length", config_["intermediate_size"]);
  }

  // GGUF has no key for this. The 27B models, which llama.cpp too knows by their layers, differ.
  void AddGemmaScoreScale(int layers_of_27b) {
    const int share = config_["hidden_size"].get<int>() / config_["num_attention_heads"].get<int>();
    config_["query_pre_attn_scalar"] = num_layers_ == layers_of_27b ? share : head_dim_;
  }

  const Header& header_;
  Settings keys_;
  Json config_;
  int num_layers_ = 0;
  int head_dim_ = 0;
};

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  void (ConfigMaker::*add_own)() = nullptr;
  bool has_interleaved_rope = false;
};

// With text alone, the RoPE of Qwen's vision models is the usual one.
constexpr Architecture kArchitectures[] = {
    {"gemma", "gemma"},
    {"gemma2", "gemma2", &ConfigMaker::Gemma2},
    {"gemma3", "gemma3_text", &ConfigMaker::Gemma3},
    {"gemma4", "gemma4_text", &ConfigMaker::Gemma4},
    {"gpt-oss", "gpt_oss", &ConfigMaker::GptOss},
    {"gpt2", "gpt2", &ConfigMaker::Gpt2},
    {"granite", "granite", &ConfigMaker::Granite, true},
    {"granitemoe", "granitemoe", &ConfigMaker::Granite, true},
    {"llama", "llama", &ConfigMaker::Llama, true},
    {"mistral3", "mistral", &ConfigMaker::Mistral3, true},
    {"olmo2", "olmo2", &ConfigMaker::Olmo2},
    {"phi2", "phi", &ConfigMaker::Phi2},
    {"phi3", "phi3", &ConfigMaker::Phi3},
    {"qwen2", "qwen2"},
    {"qwen2vl", "qwen2"},
    {"qwen3", "qwen3"},
    {"qwen35", "qwen3_5_text", &ConfigMaker::Qwen35},
    {"qwen35moe", "qwen3_5_moe_text", &ConfigMaker::Qwen35},
    {"qwen3moe", "qwen3_moe", &ConfigMaker::Qwen3Moe},
    {"qwen3vl", "qwen3"},
    {"smollm3", "smollm3", nullptr, true},
    {"stablelm", "stablelm", &ConfigMaker::StableLm},
};

const Architecture* FindArchitecture(const Header& header) {
  const std::string name = ArchitectureOf(header);
  const auto* const found = std::ranges::find(kArchitectures, name, &Architecture::name);
  return found == std::end(kArchitectures) ? nullptr : found;
}

}  // namespace

absl::StatusOr<Json> MakeConfigJson(const Header& header, const std::string& origin) {
  Settings general = SettingsUnder(header, "general.", origin);
  if (general.Text("type", "model") != "model") {
    general.RefuseUnsupported("type", "only a whole model can be served");
  }
  const Architecture* const architecture = FindArchitecture(header);
  if (architecture == nullptr) {
    const std::string known =
        absl::StrJoin(kArchitectures, ", ",
                      [](std::string* out, const Architecture& each) { *out += each.name; });
    general.RefuseUnsupported("architecture", Cat("the supported ones are ", known));
    return general.status();
  }
  KVRELAY_RETURN_IF_ERROR(general.status());
  return ConfigMaker(header, SettingsUnder(header, Cat(architecture->name, "."), origin))
      .Make(architecture->model_type, architecture->add_own);
}

bool HasInterleavedRope(const Header& header) {
  const Architecture* const architecture = FindArchitecture(header);
  return architecture != nullptr && architecture->has_interleaved_rope;
}

}  // namespace kvrelay::gguf
