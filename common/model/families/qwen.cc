#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

constexpr LlamaFamily kQwen2 = {
    .vocab_size = 151936, .mlp_size = 22016, .num_kv_heads = 32, .max_positions = 32768};

void ReadQwenWindows(Settings& settings, int default_first_layer, DecoderConfig& config) {
  const int window = settings.Flag("use_sliding_window", false) ? ReadWindow(settings) : 0;
  const int first = settings.Int("max_window_layers", default_first_layer, 0);
  AssignWindows(
      settings, window, [first](int layer) { return layer >= first; }, config);
}

DecoderConfig Qwen2Relative(Settings& settings, const LlamaFamily& family) {
  DecoderConfig config = ReadLlamaRelative(settings, family);
  for (LayerConfig& layer : config.layers) layer.attention.qkv_bias = true;
  return config;
}

DecoderConfig Qwen3Relative(Settings& settings, LlamaFamily family) {
  family.head_dim = 128;
  DecoderConfig config = ReadLlamaRelative(settings, family);
  ReadAttentionBias(settings, config);
  for (LayerConfig& layer : config.layers) layer.attention.qk_norm = HeadNorm::kShared;
  return config;
}

}  // namespace

DecoderConfig Qwen2(Settings& settings) {
  DecoderConfig config = Qwen2Relative(settings, kQwen2);
  ReadQwenWindows(settings, 28, config);
  return config;
}

DecoderConfig Qwen3(Settings& settings) {
  DecoderConfig config = Qwen3Relative(settings, kQwen2);
  ReadQwenWindows(settings, 28, config);
  return config;
}

// Its first releases have no text_config, and keep those settings at the top level.
DecoderConfig Qwen2_5Vl(Settings& settings) {
  Settings text = settings.Has("text_config")
                      ? TextSettings(settings, {"qwen2_5_vl_text", "qwen2_5_vl"})
                      : settings;
  DecoderConfig config = Qwen2Relative(text, {.vocab_size = 152064,
                                              .hidden_size = 8192,
                                              .mlp_size = 29568,
                                              .num_layers = 80,
                                              .num_heads = 64,
                                              .num_kv_heads = 8,
                                              .max_positions = 32768,
                                              .epsilon = 1e-5,
                                              .rope = {.theta = 1e6, .is_multimodal = true}});
  ReadQwenWindows(text, 80, config);
  config.eos_tokens = {151645};
  NameAsTextTower(text, {"visual."}, config);
  config.tied_head |= settings.Flag("tie_word_embeddings", false);
  return config;
}

DecoderConfig Qwen3Vl(Settings& settings) {
  Settings text = TextSettings(settings, {"qwen3_vl_text"});
  LlamaFamily family = kQwen2;
  family.max_positions = 128000;
  family.rope = {.theta = 5e5, .is_multimodal = true};
  DecoderConfig config = Qwen3Relative(text, family);
  NameAsTextTower(text, {"visual."}, config);
  config.tied_head = settings.Flag("tie_word_embeddings", false);
  return config;
}

}  // namespace kvrelay::families
