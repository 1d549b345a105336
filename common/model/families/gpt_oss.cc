#include "common/base/status.h"
#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

void RequireNumber(Settings& settings, std::string_view key, float wanted) {
  if (static_cast<float>(settings.Number(key, wanted, 0, 1e30)) != wanted) {
    settings.RefuseUnsupported(key, Cat("it must be ", wanted, ", as in every release"));
  }
}

}  // namespace

DecoderConfig GptOss(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 201088,
                                                      .hidden_size = 2880,
                                                      .mlp_size = 2880,
                                                      .num_layers = 36,
                                                      .num_heads = 64,
                                                      .num_kv_heads = 8,
                                                      .head_dim = 64,
                                                      .max_positions = 131072,
                                                      .epsilon = 1e-5,
                                                      .rope = {.theta = 150000}});
  if (!settings.Has("rope_scaling") && !settings.Has("rope_parameters")) {
    settings.Refuse("rope_parameters", "gpt-oss needs its YaRN settings, here or in rope_scaling");
  }
  RequireNumber(settings, "swiglu_alpha", kSwigluGain);
  RequireNumber(settings, "swiglu_limit", kSwigluLimit);
  UseExperts(ReadRouting(settings, 128, 4), config);
  config.names.aliases.emplace_back("router.bias", "gate.bias");
  config.names.interleaved_experts = true;
  ReadAttentionBias(settings, config, /*by_default=*/true);
  for (LayerConfig& layer : config.layers) {
    layer.attention.has_sinks = true;
    layer.feed_forward.activation = Activation::kClampedSwiglu;
    layer.feed_forward.has_bias = true;
  }
  AssignPeriodicWindows(settings, /*period=*/2, config, /*default_window=*/128);
  return config;
}

}  // namespace kvrelay::families
