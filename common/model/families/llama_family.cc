#include "common/model/families/llama_family.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace kvrelay {
namespace {

ModuleNames LlamaNames() {
  return {.optional_prefixes = {"model."},
          .token_embedding = "embed_tokens",
          .final_norm = "norm",
          .layers = "layers",
          .attention_norm = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .query_norm = "self_attn.q_norm",
          .key_norm = "self_attn.k_norm",
          .attention_out = "self_attn.o_proj",
          .mlp_norm = "post_attention_layernorm",
          .mlp_in = {"mlp.gate_proj", "mlp.up_proj"},
          .mlp_out = "mlp.down_proj",
          .buffers = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"}};
}

AttentionConfig ReadHeads(Settings& settings, const LlamaFamily& family, int hidden_size) {
  // Null asks for the derived value even where the default is a number.
  const auto read = [&](std::string_view key, int preset, int derived, int max) {
    return settings.Int(key, preset == 0 || settings.IsNull(key) ? derived : preset, 1, max);
  };
  AttentionConfig config;
  config.num_heads = settings.Int("num_attention_heads", family.num_heads, 1, kMaxHeads);
  config.num_kv_heads =
      read("num_key_value_heads", family.num_kv_heads, config.num_heads, kMaxHeads);
  config.head_dim = read("head_dim", family.head_dim, hidden_size / config.num_heads, kMaxHeadDim);
  if (config.num_heads % config.num_kv_heads != 0) {
    settings.Refuse("num_key_value_heads", Cat(config.num_heads, " attention heads cannot share ",
                                               config.num_kv_heads, " KV heads evenly"));
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    settings.Refuse("head_dim", Cat("RoPE needs heads of an even size up to ", kMaxHeadDim,
                                    ", not ", config.head_dim));
  }
  return config;
}

void ReadPositions(Settings& settings, const LlamaFamily& family, int head_dim,
                   DecoderConfig& config) {
  const int max_positions = settings.Int("max_position_embeddings", family.max_positions);
  RopeDialect dialect = family.rope;
  dialect.head_dim = head_dim;
  dialect.max_position_embeddings = max_positions;
  if (dialect.sliding_theta > 0) {
    const LayerRopes ropes = ReadLayerRopes(settings, dialect);
    config.ropes = {ropes.full, ropes.sliding};
    config.max_context = max_positions;  // These families' releases give the scaled context.
  } else {
    config.ropes = {ReadRope(settings, dialect)};
    config.max_context = ScaledContext(config.ropes.front(), max_positions);
  }
}

// Whether each layer slides, according to layer_types.
std::vector<bool> ReadLayerTypes(Settings& settings, int num_layers, int window) {
  std::vector<bool> slides(num_layers);
  const std::vector<std::string> types = settings.Texts("layer_types");
  if (std::ssize(types) != num_layers) {
    settings.Refuse("layer_types", Cat("num_hidden_layers is ", num_layers));
    return slides;
  }
  for (int i = 0; i < num_layers; ++i) {
    if (types[i] == "full_attention") continue;
    if (types[i] != "sliding_attention") {
      settings.RefuseUnsupported("layer_types", Cat("its \"", types[i], "\" is neither ",
                                                    "full_attention nor sliding_attention"));
    } else if (window == 0) {
      settings.Refuse("layer_types", "its sliding_attention needs a sliding_window in use");
    }
    slides[i] = true;
  }
  return slides;
}

}  // namespace

DecoderConfig ReadLlamaRelative(Settings& settings, const LlamaFamily& family) {
  DecoderConfig config{.names = LlamaNames()};
  LayerConfig layer{.feed_forward = {.is_gated = true}};
  config.vocab_size = settings.Int("vocab_size", family.vocab_size);
  config.hidden_size = settings.Int("hidden_size", family.hidden_size);
  layer.feed_forward.size = settings.Int("intermediate_size", family.mlp_size);
  const int num_layers = settings.Int("num_hidden_layers", family.num_layers, 1, kMaxLayers);
  layer.attention = ReadHeads(settings, family, config.hidden_size);
  config.norm.epsilon = settings.Number(family.epsilon_key, family.epsilon, 0, 1);
  layer.feed_forward.activation =
      family.gelu_means_tanh && settings.Text(family.activation_key, "") == "gelu"
          ? Activation::kGeluTanh
          : ReadActivation(settings, family.activation_key, family.activation);
  config.tied_head = settings.Flag("tie_word_embeddings", family.tied_head);
  ReadPositions(settings, family, layer.attention.head_dim, config);
  config.layers.assign(num_layers, layer);
  return config;
}

Activation ReadActivation(Settings& settings, std::string_view key, std::string_view fallback) {
  const std::string name = settings.Text(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast") {
    settings.RefuseUnsupported(
        key, "the activations are silu, swish, gelu_new, gelu_pytorch_tanh and gelu_fast");
  }
  return Activation::kGeluTanh;
}

void ReadAttentionBias(Settings& settings, DecoderConfig& config, bool by_default) {
  const bool has_bias = settings.Flag("attention_bias", by_default);
  for (LayerConfig& layer : config.layers) {
    layer.attention.qkv_bias = layer.attention.out_bias = has_bias;
  }
}

int ReadWindow(Settings& settings, int default_window) {
  return settings.IsNull("sliding_window") ? 0 : settings.Int("sliding_window", default_window);
}

void ReadUniformWindow(Settings& settings, DecoderConfig& config) {
  const int window = settings.Int("sliding_window", 0);
  for (LayerConfig& layer : config.layers) layer.attention.window = window;
}

void AssignWindows(Settings& settings, int window, absl::FunctionRef<bool(int layer)> slides,
                   DecoderConfig& config) {
  const bool has_types = settings.Has("layer_types");
  const std::vector<bool> marked =
      has_types ? ReadLayerTypes(settings, config.num_layers(), window) : std::vector<bool>();
  for (int i = 0; i < config.num_layers(); ++i) {
    if (window == 0 || !(has_types ? marked[i] : slides(i))) continue;
    AttentionConfig& attention = config.layers[i].attention;
    attention.window = window;
    attention.rope_index = config.ropes.size() > 1 ? 1 : 0;
  }
}

void AssignPeriodicWindows(Settings& settings, int period, DecoderConfig& config,
                           int default_window) {
  const int window = ReadWindow(settings, default_window);
  if (window == 0 && !settings.Has("layer_types")) {
    settings.Refuse("sliding_window", "some layers need one unless layer_types says otherwise");
  }
  AssignWindows(
      settings, window, [period](int layer) { return (layer + 1) % period != 0; }, config);
}

Routing ReadRouting(Settings& settings, int default_num_experts, int default_num_active) {
  const auto read = [&](std::string_view key, int fallback) {
    return settings.Int(key, fallback, 1, Routing::kMaxExperts);
  };
  const int num_experts = read("num_local_experts", read("num_experts", default_num_experts));
  const int num_active =
      settings.Int("num_experts_per_tok", default_num_active, 1, Routing::kMaxActive);
  if (num_active > num_experts) {
    settings.Refuse("num_experts_per_tok", Cat("there are only ", num_experts, " experts"));
  }
  return {num_experts, num_active};
}

void UseExperts(const Routing& routing, DecoderConfig& config) {
  // Those of Mixtral's and Granite's releases, and of the transformers that saves them again.
  config.names.aliases = {{".block_sparse_moe.", ".mlp."},
                          {".w1.", ".gate_proj."},
                          {".w2.", ".down_proj."},
                          {".w3.", ".up_proj."},
                          {"input_linear.weight", "experts.gate_up_proj"},
                          {"output_linear.weight", "experts.down_proj"},
                          {"router.layer.weight", "gate.weight"},
                          {"router.weight", "gate.weight"}};
  for (LayerConfig& layer : config.layers) layer.feed_forward.routing = routing;
}

Settings TextSettings(Settings& settings, std::initializer_list<std::string_view> types) {
  Settings text = settings.Section("text_config");
  if (std::ranges::count(types, text.Text("model_type", *types.begin())) == 0) {
    const std::vector<std::string> names(types.begin(), types.end());
    text.RefuseUnsupported("model_type",
                           Cat("this model's text tower must be ", absl::StrJoin(names, " or ")));
  }
  if (!text.Flag("is_causal", true)) {
    text.RefuseUnsupported("is_causal", "only causal attention is supported");
  }
  return text;
}

void NameAsTextTower(Settings& text, const std::vector<std::string>& other_towers,
                     DecoderConfig& config) {
  config.names.optional_prefixes = {"language_model.model.", "model.language_model.",
                                    "language_model.", "model."};
  config.names.skipped.insert(config.names.skipped.end(), other_towers.begin(), other_towers.end());
  if (text.Has("eos_token_id")) config.eos_tokens = text.Ints("eos_token_id");
}

}  // namespace kvrelay
