#include <algorithm>
#include <vector>

#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

LlamaFamily QwenDefaults(int head_dim) {
  return {.vocab_size = 151936,
          .mlp_size = 22016,
          .num_kv_heads = 32,
          .head_dim = head_dim,
          .max_positions = 32768};
}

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

DecoderConfig Qwen3Relative(Settings& settings, const LlamaFamily& family) {
  DecoderConfig config = ReadLlamaRelative(settings, family);
  ReadAttentionBias(settings, config);
  for (LayerConfig& layer : config.layers) layer.attention.qk_norm = HeadNorm::kShared;
  return config;
}

}  // namespace

DecoderConfig Qwen2(Settings& settings) {
  DecoderConfig config = Qwen2Relative(settings, QwenDefaults(/*head_dim=*/0));
  ReadQwenWindows(settings, 28, config);
  return config;
}

DecoderConfig Qwen3(Settings& settings) {
  DecoderConfig config = Qwen3Relative(settings, QwenDefaults(/*head_dim=*/128));
  ReadQwenWindows(settings, 28, config);
  return config;
}

DecoderConfig Qwen3Moe(Settings& settings) {
  DecoderConfig config = Qwen3Relative(settings, {.vocab_size = 151936,
                                                  .hidden_size = 2048,
                                                  .mlp_size = 6144,
                                                  .num_layers = 24,
                                                  .num_kv_heads = 4,
                                                  .max_positions = 32768});
  Routing routing = ReadRouting(settings, 128, 8);
  routing.renormalizes = settings.Flag("norm_topk_prob", false);
  UseExperts(routing, config);
  const int window = settings.Flag("use_sliding_window", false) ? ReadWindow(settings) : 0;
  const int expert_size = settings.Int("moe_intermediate_size", 768);
  const int period = settings.Int("decoder_sparse_step", 1);
  const std::vector<int> dense_layers = settings.Ints("mlp_only_layers");
  for (int i = 0; i < config.num_layers(); ++i) {
    LayerConfig& layer = config.layers[i];
    layer.attention.window = window;
    if ((i + 1) % period == 0 && std::ranges::count(dense_layers, i) == 0) {
      layer.feed_forward.size = expert_size;
    } else {
      layer.feed_forward.routing = {};
    }
  }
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
  LlamaFamily family = QwenDefaults(/*head_dim=*/128);
  family.max_positions = 128000;
  family.rope = {.theta = 5e5, .is_multimodal = true};
  DecoderConfig config = Qwen3Relative(text, family);
  NameAsTextTower(text, {"visual."}, config);
  config.tied_head = settings.Flag("tie_word_embeddings", false);
  return config;
}

}  // namespace kvrelay::families
