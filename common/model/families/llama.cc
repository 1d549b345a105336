#include "common/base/status.h"
#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

// Reads the two options by which Llama itself adds to what its relatives share.
DecoderConfig LlamaWithBiases(Settings& settings, const LlamaFamily& family) {
  DecoderConfig config = ReadLlamaRelative(settings, family);
  ReadAttentionBias(settings, config);
  const bool mlp_bias = settings.Flag("mlp_bias", false);
  for (LayerConfig& layer : config.layers) layer.feed_forward.has_bias = mlp_bias;
  return config;
}

// Whether each of SmolLM3's layers has RoPE. Despite its name, no_rope_layers has a 1 for those.
std::vector<int> ReadLayersWithRope(Settings& settings, int num_layers) {
  std::vector<int> has_rope = settings.Ints("no_rope_layers");
  if (settings.Has("no_rope_layers") && std::ssize(has_rope) < num_layers) {
    settings.Refuse("no_rope_layers", Cat("num_hidden_layers is ", num_layers));
  }
  const int interval = settings.Int("no_rope_layer_interval", 4);
  while (std::ssize(has_rope) < num_layers) {
    has_rope.push_back((std::ssize(has_rope) + 1) % interval != 0);
  }
  return has_rope;
}

}  // namespace

DecoderConfig Llama(Settings& settings) {
  DecoderConfig config =
      LlamaWithBiases(settings, {.vocab_size = 32000, .mlp_size = 11008, .max_positions = 2048});
  config.eos_tokens = {2};
  return config;
}

// Llama with four constant factors.
DecoderConfig Granite(Settings& settings) {
  const auto factor = [&](std::string_view key) { return settings.Number(key, 1, 1e-6, 1e6); };
  DecoderConfig config = Llama(settings);
  config.input_scale = factor("embedding_multiplier");
  config.residual_scale = factor("residual_multiplier");
  config.logit_scale = 1 / factor("logits_scaling");
  const double score_scale = factor("attention_multiplier");
  for (LayerConfig& layer : config.layers) {
    layer.attention.score_dim = 1 / (score_scale * score_scale);
  }
  return config;
}

DecoderConfig GraniteMoe(Settings& settings) {
  DecoderConfig config = Granite(settings);
  UseExperts(ReadRouting(settings, 8, 2), config);
  return config;
}

// Llama in which some layers have no RoPE. By default, only those may have a window.
DecoderConfig SmolLm3(Settings& settings) {
  DecoderConfig config = LlamaWithBiases(settings, {.vocab_size = 128256,
                                                    .hidden_size = 2048,
                                                    .mlp_size = 11008,
                                                    .num_layers = 36,
                                                    .num_heads = 16,
                                                    .num_kv_heads = 4,
                                                    .max_positions = 32768,
                                                    .tied_head = true,
                                                    .rope = {.theta = 2e6}});
  const std::vector<int> has_rope = ReadLayersWithRope(settings, config.num_layers());
  const int window =
      settings.Flag("use_sliding_window", false) ? settings.Int("sliding_window", 0) : 0;
  AssignWindows(
      settings, window, [&](int layer) { return has_rope[layer] == 0; }, config);
  config.ropes.push_back({.type = Rope::Type::kNone});
  for (int i = 0; i < config.num_layers(); ++i) {
    config.layers[i].attention.rope_index = has_rope[i] != 0 ? 0 : 1;
  }
  config.eos_tokens = {128001};
  return config;
}

}  // namespace kvrelay::families
