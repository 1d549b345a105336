#include "common/model/architectures.h"

#include <absl/functional/function_ref.h>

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

// Gives `window` to the layers that layer_types marks, or else to those that `slides` picks.
void AssignWindows(Settings& settings, int window, absl::FunctionRef<bool(int layer)> slides,
                   DecoderConfig& config) {
  if (!settings.Has("layer_types")) {
    for (int i = 0; i < config.num_layers; ++i) config.windows[i] = slides(i) ? window : 0;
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

// What Llama's relatives differ in: defaults, and the spelling of keys.
struct Family {
  int vocab_size = 0;
  int hidden_size = 4096;
  int mlp_size = 0;
  int num_layers = 32;
  int num_heads = 32;
  int num_kv_heads = 0;  // 0 is derived from the other settings
  int head_dim = 0;      // likewise
  int max_positions = 0;
  std::string_view epsilon_key = "rms_norm_eps";
  double epsilon = 1e-6;
  std::string_view activation_key = "hidden_act";
  std::string_view activation = "silu";
  bool gelu_means_tanh = false;
  bool tied_head = false;
  double partial_rotary_factor = 0;  // as in RopeDialect
  bool is_phi3 = false;              // likewise
  bool has_layer_ropes = false;
};

void ReadHeads(Settings& settings, const Family& family, DecoderConfig& config) {
  // Null asks for the derived value even where the default is a number.
  const auto read = [&](std::string_view key, int preset, int derived, int max) {
    return settings.Int(key, preset == 0 || settings.IsNull(key) ? derived : preset, 1, max);
  };
  config.num_heads = settings.Int("num_attention_heads", family.num_heads, 1, kMaxHeads);
  config.num_kv_heads =
      read("num_key_value_heads", family.num_kv_heads, config.num_heads, kMaxHeads);
  config.head_dim =
      read("head_dim", family.head_dim, config.hidden_size / config.num_heads, kMaxHeadDim);
  if (config.num_heads % config.num_kv_heads != 0) {
    settings.Refuse("num_key_value_heads", Cat(config.num_heads, " attention heads cannot share ",
                                               config.num_kv_heads, " KV heads evenly"));
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    settings.Refuse("head_dim", Cat("RoPE needs heads of an even size up to ", kMaxHeadDim,
                                    ", not ", config.head_dim));
  }
}

void ReadPositions(Settings& settings, const Family& family, DecoderConfig& config) {
  const int max_positions = settings.Int("max_position_embeddings", family.max_positions);
  const RopeDialect dialect{config.head_dim, max_positions, family.partial_rotary_factor,
                            family.is_phi3};
  if (family.has_layer_ropes) {
    const LayerRopes ropes = ReadLayerRopes(settings, dialect);
    config.rope = ropes.full;
    config.window_rope = ropes.sliding;
    config.max_context = max_positions;  // which its releases have already scaled
  } else {
    config.rope = ReadRope(settings, dialect);
    config.max_context = ScaledContext(*config.rope, max_positions);
  }
}

DecoderConfig LlamaRelative(Settings& settings, const Family& family) {
  DecoderConfig config{.names = LlamaNames(), .gated_mlp = true};
  config.vocab_size = settings.Int("vocab_size", family.vocab_size);
  config.hidden_size = settings.Int("hidden_size", family.hidden_size);
  config.mlp_size = settings.Int("intermediate_size", family.mlp_size);
  config.num_layers = settings.Int("num_hidden_layers", family.num_layers, 1, kMaxLayers);
  ReadHeads(settings, family, config);
  config.norm_epsilon = settings.Number(family.epsilon_key, family.epsilon, 0, 1);
  config.activation = family.gelu_means_tanh && settings.Text(family.activation_key, "") == "gelu"
                          ? Activation::kGeluTanh
                          : ReadActivation(settings, family.activation_key, family.activation);
  config.tied_head = settings.Flag("tie_word_embeddings", family.tied_head);
  ReadPositions(settings, family, config);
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
      {.vocab_size = 32000, .mlp_size = 14336, .num_kv_heads = 8, .max_positions = 131072});
  AssignWindows(
      settings, ReadWindow(settings), [](int) { return true; }, config);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Qwen(Settings& settings, int default_head_dim) {
  DecoderConfig config = LlamaRelative(settings, {.vocab_size = 151936,
                                                  .mlp_size = 22016,
                                                  .num_kv_heads = 32,
                                                  .head_dim = default_head_dim,
                                                  .max_positions = 32768});
  const int window = settings.Flag("use_sliding_window", false) ? ReadWindow(settings) : 0;
  const int first = settings.Int("max_window_layers", 28, 0);
  AssignWindows(
      settings, window, [first](int layer) { return layer >= first; }, config);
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
  config.qk_norm = HeadNorm::kShared;
  return config;
}

DecoderConfig GemmaRelative(Settings& settings, Family family) {
  family.head_dim = 256;
  family.activation = "gelu_pytorch_tanh";
  family.tied_head = true;
  DecoderConfig config = LlamaRelative(settings, family);
  config.norm_offset = 1;
  config.scale_embeddings = true;
  config.qkv_bias = config.attention_out_bias = settings.Flag("attention_bias", false);
  config.eos_tokens = {1};
  if (settings.Flag("use_bidirectional_attention", false)) {
    settings.RefuseUnsupported("use_bidirectional_attention", "only causal attention is supported");
  }
  return config;
}

// Its first releases say "gelu" and were trained with the tanh form.
DecoderConfig Gemma(Settings& settings) {
  return GemmaRelative(settings, {.vocab_size = 256000,
                                  .hidden_size = 3072,
                                  .mlp_size = 24576,
                                  .num_layers = 28,
                                  .num_heads = 16,
                                  .num_kv_heads = 16,
                                  .max_positions = 8192,
                                  .gelu_means_tanh = true});
}

// Null means no cap; absent means the default one.
double ReadCap(Settings& settings, std::string_view key, double fallback) {
  return settings.IsNull(key) ? 0 : settings.Number(key, fallback, 1e-3, 1e6);
}

// Gemma 2 and 3. By default, the last of every `period` layers has no window.
DecoderConfig LaterGemma(Settings& settings, Family family, int period) {
  family.hidden_size = 2304;
  family.mlp_size = 9216;
  family.num_layers = 26;
  family.num_heads = 8;
  family.num_kv_heads = 4;
  family.activation_key = "hidden_activation";
  DecoderConfig config = GemmaRelative(settings, family);
  config.block = Block::kSandwich;
  config.names.attention_out_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_out_norm = "post_feedforward_layernorm";
  config.score_dim = settings.Number("query_pre_attn_scalar", 256, 1e-3, 1e6);

  const int window = ReadWindow(settings);
  if (window == 0 && !settings.Has("layer_types")) {
    settings.Refuse("sliding_window", "some layers need one unless layer_types says otherwise");
  }
  AssignWindows(
      settings, window, [period](int layer) { return (layer + 1) % period != 0; }, config);
  return config;
}

DecoderConfig Gemma2(Settings& settings) {
  DecoderConfig config =
      LaterGemma(settings, {.vocab_size = 256000, .max_positions = 8192}, /*period=*/2);
  config.score_cap = ReadCap(settings, "attn_logit_softcapping", 50);
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 30);
  return config;
}

// Whether such a cap is meant cannot be known, so neither guess is made.
void RefuseIgnoredCap(Settings& settings, std::string_view key) {
  if (settings.Has(key)) {
    settings.RefuseUnsupported(key, "transformers ignores it in this model type; set it to null");
  }
}

DecoderConfig Gemma3Text(Settings& settings) {
  DecoderConfig config =
      LaterGemma(settings, {.vocab_size = 262208, .max_positions = 131072, .has_layer_ropes = true},
                 settings.Int("sliding_window_pattern", 6));
  config.qk_norm = HeadNorm::kShared;
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 0);
  RefuseIgnoredCap(settings, "attn_logit_softcapping");
  return config;
}

// The text tower alone.
DecoderConfig Gemma3(Settings& settings) {
  Settings text = settings.Section("text_config");
  if (text.Text("model_type", "gemma3_text") != "gemma3_text") {
    text.RefuseUnsupported("model_type", "the text tower of gemma3 must be gemma3_text");
  }
  if (!text.Flag("is_causal", true)) {
    text.RefuseUnsupported("is_causal", "only causal attention is supported");
  }
  RefuseIgnoredCap(text, "final_logit_softcapping");
  DecoderConfig config = Gemma3Text(text);
  config.names.optional_prefixes = {"language_model.model.", "model.language_model.",
                                    "language_model.", "model."};
  config.names.other_towers = {"vision_tower.", "multi_modal_projector."};
  config.tied_head = settings.Flag("tie_word_embeddings", true);
  if (text.Has("eos_token_id")) config.eos_tokens = text.Ints("eos_token_id");
  return config;
}

// Phi-1, Phi-1.5 and Phi-2.
DecoderConfig Phi(Settings& settings) {
  DecoderConfig config = LlamaRelative(settings, {.vocab_size = 51200,
                                                  .hidden_size = 2048,
                                                  .mlp_size = 8192,
                                                  .num_layers = 24,
                                                  .max_positions = 2048,
                                                  .epsilon_key = "layer_norm_eps",
                                                  .epsilon = 1e-5,
                                                  .activation = "gelu_new",
                                                  .partial_rotary_factor = 0.5});
  config.names.final_norm = "final_layernorm";
  config.names.query_norm = "self_attn.q_layernorm";
  config.names.key_norm = "self_attn.k_layernorm";
  config.names.attention_out = "self_attn.dense";
  config.names.mlp_in = {"mlp.fc1"};
  config.names.mlp_out = "mlp.fc2";
  config.norm = NormKind::kLayer;
  config.block = Block::kParallel;
  config.gated_mlp = false;
  config.qkv_bias = config.attention_out_bias = config.mlp_bias = config.head_bias = true;
  if (settings.Flag("qk_layernorm", false)) config.qk_norm = HeadNorm::kShared;
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Phi3(Settings& settings) {
  DecoderConfig config = LlamaRelative(settings, {.vocab_size = 32064,
                                                  .hidden_size = 3072,
                                                  .mlp_size = 8192,
                                                  .max_positions = 4096,
                                                  .epsilon = 1e-5,
                                                  .partial_rotary_factor = 1,
                                                  .is_phi3 = true});
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.mlp_in = {"mlp.gate_up_proj"};
  config.windows.assign(config.num_layers, settings.Int("sliding_window", 0));
  config.eos_tokens = {32000};
  return config;
}

DecoderConfig StableLm(Settings& settings) {
  DecoderConfig config = LlamaRelative(settings, {.vocab_size = 50304,
                                                  .hidden_size = 2560,
                                                  .mlp_size = 6912,
                                                  .num_kv_heads = 32,
                                                  .max_positions = 4096,
                                                  .epsilon_key = "layer_norm_eps",
                                                  .epsilon = 1e-5,
                                                  .partial_rotary_factor = 0.25});
  config.names.query_norm = "self_attn.q_layernorm.norms";
  config.names.key_norm = "self_attn.k_layernorm.norms";
  config.norm = NormKind::kLayer;
  config.qkv_bias = settings.Flag("use_qkv_bias", false);
  if (settings.Flag("use_parallel_residual", false)) config.block = Block::kParallel;
  if (settings.Flag("qk_layernorm", false)) config.qk_norm = HeadNorm::kPerHead;
  config.eos_tokens = {0};
  return config;
}

ModuleNames Gpt2Names() {
  return {.optional_prefixes = {"transformer."},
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
    {"gemma", Gemma}, {"gemma2", Gemma2}, {"gemma3", Gemma3},   {"gemma3_text", Gemma3Text},
    {"gpt2", Gpt2},   {"llama", Llama},   {"mistral", Mistral}, {"phi", Phi},
    {"phi3", Phi3},   {"qwen2", Qwen2},   {"qwen3", Qwen3},     {"stablelm", StableLm}};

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
