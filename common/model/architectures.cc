#include "common/model/architectures.h"

#include "common/base/status.h"
#include "common/model/llama_family.h"

namespace kvrelay {
namespace {

// Reads attention_bias, which gives a bias to all four projections of attention.
void ReadAttentionBias(Settings& settings, DecoderConfig& config) {
  const bool has_bias = settings.Flag("attention_bias", false);
  for (LayerConfig& layer : config.layers) {
    layer.attention.qkv_bias = layer.attention.out_bias = has_bias;
  }
}

DecoderConfig Llama(Settings& settings) {
  DecoderConfig config =
      ReadLlamaRelative(settings, {.vocab_size = 32000, .mlp_size = 11008, .max_positions = 2048});
  ReadAttentionBias(settings, config);
  const bool mlp_bias = settings.Flag("mlp_bias", false);
  for (LayerConfig& layer : config.layers) layer.feed_forward.has_bias = mlp_bias;
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Mistral(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(
      settings,
      {.vocab_size = 32000, .mlp_size = 14336, .num_kv_heads = 8, .max_positions = 131072});
  AssignWindows(
      settings, ReadWindow(settings), [](int) { return true; }, config);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Qwen(Settings& settings, int default_head_dim) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 151936,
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
  for (LayerConfig& layer : config.layers) layer.attention.qkv_bias = true;
  return config;
}

DecoderConfig Qwen3(Settings& settings) {
  DecoderConfig config = Qwen(settings, /*default_head_dim=*/128);
  ReadAttentionBias(settings, config);
  for (LayerConfig& layer : config.layers) layer.attention.qk_norm = HeadNorm::kShared;
  return config;
}

DecoderConfig GemmaRelative(Settings& settings, LlamaFamily family) {
  family.head_dim = 256;
  family.activation = "gelu_pytorch_tanh";
  family.tied_head = true;
  DecoderConfig config = ReadLlamaRelative(settings, family);
  config.norm.offset = 1;
  config.scale_embeddings = true;
  ReadAttentionBias(settings, config);
  config.eos_tokens = {1};
  if (settings.Flag("use_bidirectional_attention", false)) {
    settings.RefuseUnsupported("use_bidirectional_attention", "only causal attention is supported");
  }
  return config;
}

// Gemma's first releases say "gelu", but were trained with the tanh form.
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
DecoderConfig LaterGemma(Settings& settings, LlamaFamily family, int period) {
  family.hidden_size = 2304;
  family.mlp_size = 9216;
  family.num_layers = 26;
  family.num_heads = 8;
  family.num_kv_heads = 4;
  family.activation_key = "hidden_activation";
  DecoderConfig config = GemmaRelative(settings, family);
  config.names.attention_out_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_out_norm = "post_feedforward_layernorm";
  const double score_dim = settings.Number("query_pre_attn_scalar", 256, 1e-3, 1e6);
  for (LayerConfig& layer : config.layers) {
    layer.block = Block::kSandwich;
    layer.attention.score_dim = score_dim;
  }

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
  const double score_cap = ReadCap(settings, "attn_logit_softcapping", 50);
  for (LayerConfig& layer : config.layers) layer.attention.score_cap = score_cap;
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 30);
  return config;
}

// transformers ignores this cap, so there is no telling whether the model was trained with it.
void RefuseIgnoredCap(Settings& settings, std::string_view key) {
  if (settings.Has(key)) {
    settings.RefuseUnsupported(key, "transformers ignores it in this model type; set it to null");
  }
}

DecoderConfig Gemma3Text(Settings& settings) {
  DecoderConfig config =
      LaterGemma(settings, {.vocab_size = 262208, .max_positions = 131072, .has_layer_ropes = true},
                 settings.Int("sliding_window_pattern", 6));
  for (LayerConfig& layer : config.layers) layer.attention.qk_norm = HeadNorm::kShared;
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 0);
  RefuseIgnoredCap(settings, "attn_logit_softcapping");
  return config;
}

// The multimodal Gemma 3, of which only the text tower is loaded.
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
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 51200,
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
  config.norm.kind = NormKind::kLayer;
  config.head_bias = true;
  const bool has_qk_norm = settings.Flag("qk_layernorm", false);
  for (LayerConfig& layer : config.layers) {
    layer.block = Block::kParallel;
    layer.attention.qkv_bias = layer.attention.out_bias = true;
    layer.attention.qk_norm = has_qk_norm ? HeadNorm::kShared : HeadNorm::kNone;
    layer.feed_forward.is_gated = false;
    layer.feed_forward.has_bias = true;
  }
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Phi3(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 32064,
                                                      .hidden_size = 3072,
                                                      .mlp_size = 8192,
                                                      .max_positions = 4096,
                                                      .epsilon = 1e-5,
                                                      .partial_rotary_factor = 1,
                                                      .is_phi3 = true});
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.mlp_in = {"mlp.gate_up_proj"};
  const int window = settings.Int("sliding_window", 0);
  for (LayerConfig& layer : config.layers) layer.attention.window = window;
  config.eos_tokens = {32000};
  return config;
}

DecoderConfig StableLm(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 50304,
                                                      .hidden_size = 2560,
                                                      .mlp_size = 6912,
                                                      .num_kv_heads = 32,
                                                      .max_positions = 4096,
                                                      .epsilon_key = "layer_norm_eps",
                                                      .epsilon = 1e-5,
                                                      .partial_rotary_factor = 0.25});
  config.names.query_norm = "self_attn.q_layernorm.norms";
  config.names.key_norm = "self_attn.k_layernorm.norms";
  config.norm.kind = NormKind::kLayer;
  const bool qkv_bias = settings.Flag("use_qkv_bias", false);
  const bool is_parallel = settings.Flag("use_parallel_residual", false);
  const bool has_qk_norm = settings.Flag("qk_layernorm", false);
  for (LayerConfig& layer : config.layers) {
    layer.block = is_parallel ? Block::kParallel : Block::kSerial;
    layer.attention.qkv_bias = qkv_bias;
    layer.attention.qk_norm = has_qk_norm ? HeadNorm::kPerHead : HeadNorm::kNone;
  }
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
  DecoderConfig config{.names = Gpt2Names(), .norm = {NormKind::kLayer}, .eos_tokens = {50256}};
  AttentionConfig attention{.qkv_bias = true, .out_bias = true};
  FeedForwardConfig feed_forward{.has_bias = true};
  config.vocab_size = settings.Int("vocab_size", 50257);
  // transformers accepts the other families' names too, and prefers them.
  config.hidden_size = settings.Int("hidden_size", settings.Int("n_embd", 768));
  config.max_context = settings.Int("max_position_embeddings", settings.Int("n_positions", 1024));
  const int num_layers =
      settings.Int("num_hidden_layers", settings.Int("n_layer", 12, 1, kMaxLayers), 1, kMaxLayers);
  attention.num_heads = attention.num_kv_heads =
      settings.Int("num_attention_heads", settings.Int("n_head", 12, 1, kMaxHeads), 1, kMaxHeads);
  attention.head_dim = config.hidden_size / attention.num_heads;
  if (config.hidden_size % attention.num_heads != 0) {
    settings.Refuse("n_head", Cat(config.hidden_size, " columns do not make ", attention.num_heads,
                                  " equal heads"));
  }
  feed_forward.size = settings.Int("n_inner", 4 * config.hidden_size);
  config.norm.epsilon = settings.Number("layer_norm_epsilon", 1e-5, 0, 1);
  feed_forward.activation = ReadActivation(settings, "activation_function", "gelu_new");
  config.tied_head = settings.Flag("tie_word_embeddings", true);

  // reorder_and_upcast_attn asks for float32 scores, which every back end computes anyway.
  attention.scale_scores = settings.Flag("scale_attn_weights", true);
  for (const std::string_view key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (settings.Flag(key, false)) settings.RefuseUnsupported(key, "only false is supported");
  }
  config.layers.assign(num_layers, {.attention = attention, .feed_forward = feed_forward});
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
