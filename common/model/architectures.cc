#include "common/model/architectures.h"

#include "common/base/status.h"

namespace kvrelay {
namespace {

// Far above any real model's, and low enough that products of sizes fit an int.
constexpr int kMaxLayers = 4096;
constexpr int kMaxHeads = 4096;
constexpr int kMaxHeadDim = 4096;

Activation ReadActivation(Settings& settings, std::string_view key, std::string_view fallback) {
  const std::string name = settings.Text(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast") {
    settings.RefuseUnsupported(
        key, "the activations are silu, swish, gelu_new, gelu_pytorch_tanh and gelu_fast");
  }
  return Activation::kGeluTanh;
}

// Null means no window; absent means the default one.
int ReadWindow(Settings& settings) {
  return settings.IsNull("sliding_window") ? 0 : settings.Int("sliding_window", 4096);
}

// Gives `window` to the layers that layer_types marks, or else to those from `first_layer` on.
void AssignWindows(Settings& settings, int window, int first_layer, DecoderConfig& config) {
  if (!settings.Has("layer_types")) {
    for (int i = first_layer; i < config.num_layers; ++i) config.windows[i] = window;
    return;
  }
  const std::vector<std::string> types = settings.Texts("layer_types");
  if (types.size() != config.num_layers) {
    return settings.Refuse("layer_types", Cat("num_hidden_layers is ", config.num_layers));
  }
  for (int i = 0; i < config.num_layers; ++i) {
    if (types[i] == "full_attention") continue;
    if (types[i] != "sliding_attention") {
      settings.RefuseUnsupported("layer_types", Cat("its \"", types[i], "\" is neither ",
                                                    "full_attention nor sliding_attention"));
    } else if (window == 0) {
      settings.Refuse("layer_types", "its sliding_attention needs a sliding_window in use");
    }
    config.windows[i] = window;
  }
}

ModuleNames LlamaNames() {
  return {.optional_prefix = "model.",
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

// The defaults in which Llama's relatives differ. A 0 is derived from the other settings.
struct Defaults {
  int vocab_size = 0;
  int mlp_size = 0;
  int max_positions = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
};

void ReadHeads(Settings& settings, const Defaults& defaults, DecoderConfig& config) {
  // Null asks for the derived value even where the default is a number.
  const auto read = [&](std::string_view key, int preset, int derived, int max) {
    return settings.Int(key, preset == 0 || settings.IsNull(key) ? derived : preset, 1, max);
  };
  config.num_heads = settings.Int("num_attention_heads", 32, 1, kMaxHeads);
  config.num_kv_heads =
      read("num_key_value_heads", defaults.num_kv_heads, config.num_heads, kMaxHeads);
  config.head_dim =
      read("head_dim", defaults.head_dim, config.hidden_size / config.num_heads, kMaxHeadDim);
  if (config.num_heads % config.num_kv_heads != 0) {
    settings.Refuse("num_key_value_heads", Cat(config.num_heads, " attention heads cannot share ",
                                               config.num_kv_heads, " KV heads evenly"));
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    settings.Refuse("head_dim", Cat("RoPE needs heads of an even size up to ", kMaxHeadDim,
                                    ", not ", config.head_dim));
  }
}

DecoderConfig LlamaRelative(Settings& settings, const Defaults& defaults) {
  DecoderConfig config{.names = LlamaNames(), .gated_mlp = true};
  config.vocab_size = settings.Int("vocab_size", defaults.vocab_size);
  config.hidden_size = settings.Int("hidden_size", 4096);
  config.mlp_size = settings.Int("intermediate_size", defaults.mlp_size);
  config.num_layers = settings.Int("num_hidden_layers", 32, 1, kMaxLayers);
  ReadHeads(settings, defaults, config);
  config.norm_epsilon = settings.Number("rms_norm_eps", 1e-6, 0, 1);
  config.activation = ReadActivation(settings, "hidden_act", "silu");
  config.tied_head = settings.Flag("tie_word_embeddings", false);
  const int max_positions = settings.Int("max_position_embeddings", defaults.max_positions);
  config.rope = ReadRope(settings, max_positions);
  config.max_context = ScaledContext(*config.rope, max_positions);
  config.windows.resize(config.num_layers);
  return config;
}

DecoderConfig Llama(Settings& settings) {
  DecoderConfig config =
      LlamaRelative(settings, {.vocab_size = 32000, .mlp_size = 11008, .max_positions = 2048});
  config.qkv_bias = config.attention_out_bias = settings.Flag("attention_bias", false);
  config.mlp_bias = settings.Flag("mlp_bias", false);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Mistral(Settings& settings) {
  DecoderConfig config = LlamaRelative(
      settings,
      {.vocab_size = 32000, .mlp_size = 14336, .max_positions = 131072, .num_kv_heads = 8});
  AssignWindows(settings, ReadWindow(settings), 0, config);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Qwen(Settings& settings, int default_head_dim) {
  DecoderConfig config = LlamaRelative(settings, {.vocab_size = 151936,
                                                  .mlp_size = 22016,
                                                  .max_positions = 32768,
                                                  .num_kv_heads = 32,
                                                  .head_dim = default_head_dim});
  const int window = settings.Flag("use_sliding_window", false) ? ReadWindow(settings) : 0;
  AssignWindows(settings, window, settings.Int("max_window_layers", 28, 0), config);
  return config;
}

DecoderConfig Qwen2(Settings& settings) {
  DecoderConfig config = Qwen(settings, /*default_head_dim=*/0);
  config.qkv_bias = true;
  return config;
}

DecoderConfig Qwen3(Settings& settings) {
  DecoderConfig config = Qwen(settings, /*default_head_dim=*/128);
  config.qkv_bias = config.attention_out_bias = settings.Flag("attention_bias", false);
  config.qk_norm = true;
  return config;
}

ModuleNames Gpt2Names() {
  return {.optional_prefix = "transformer.",
          .token_embedding = "wte",
          .position_embedding = "wpe",
          .final_norm = "ln_f",
          .layers = "h",
          .attention_norm = "ln_1",
          .qkv = {"attn.c_attn"},
          .attention_out = "attn.c_proj",
          .mlp_norm = "ln_2",
          .mlp_in = {"mlp.c_fc"},
          .mlp_out = "mlp.c_proj",
          .transposed = true,
          .buffers = {".attn.bias", ".attn.masked_bias"}};
}

DecoderConfig Gpt2(Settings& settings) {
  DecoderConfig config{.names = Gpt2Names(), .norm = NormKind::kLayer, .eos_tokens = {50256}};
  config.qkv_bias = config.attention_out_bias = config.mlp_bias = true;
  config.vocab_size = settings.Int("vocab_size", 50257);
  // transformers accepts the other families' names too, and prefers them.
  config.hidden_size = settings.Int("hidden_size", settings.Int("n_embd", 768));
  config.max_context = settings.Int("max_position_embeddings", settings.Int("n_positions", 1024));
  config.num_layers =
      settings.Int("num_hidden_layers", settings.Int("n_layer", 12, 1, kMaxLayers), 1, kMaxLayers);
  config.num_heads = config.num_kv_heads =
      settings.Int("num_attention_heads", settings.Int("n_head", 12, 1, kMaxHeads), 1, kMaxHeads);
  config.head_dim = config.hidden_size / config.num_heads;
  if (config.hidden_size % config.num_heads != 0) {
    settings.Refuse("n_head", Cat(config.hidden_size, " columns do not make ", config.num_heads,
                                  " equal heads"));
  }
  config.mlp_size = settings.Int("n_inner", 4 * config.hidden_size);
  config.norm_epsilon = settings.Number("layer_norm_epsilon", 1e-5, 0, 1);
  config.activation = ReadActivation(settings, "activation_function", "gelu_new");
  config.tied_head = settings.Flag("tie_word_embeddings", true);
  config.windows.resize(config.num_layers);

  // reorder_and_upcast_attn asks for float32 scores, which every back end computes anyway.
  config.scale_scores = settings.Flag("scale_attn_weights", true);
  for (const std::string_view key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (settings.Flag(key, false)) settings.RefuseUnsupported(key, "only false is supported");
  }
  return config;
}

struct Architecture {
  std::string_view model_type;
  DecoderConfig (*read)(Settings&);
};

constexpr Architecture kArchitectures[] = {
    {"gpt2", Gpt2}, {"llama", Llama}, {"mistral", Mistral}, {"qwen2", Qwen2}, {"qwen3", Qwen3}};

}  // namespace

DecoderConfig ReadArchitecture(Settings& settings) {
  const std::string model_type = settings.Text("model_type", "");
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.model_type == model_type) {
      DecoderConfig config = architecture.read(settings);
      config.model_type = model_type;
      return config;
    }
    known += Cat(known.empty() ? "" : ", ", architecture.model_type);
  }
  settings.RefuseUnsupported("model_type", Cat("the supported types are ", known));
  return {};
}

}  // namespace kvrelay
