#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

constexpr double kOlmo3Theta = 5e5;

// OLMo normalises the output of each branch, and not its input.
DecoderConfig OlmoRelative(Settings& settings, const RopeDialect& rope) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 50304,
                                                      .mlp_size = 11008,
                                                      .max_positions = 2048,
                                                      .epsilon = 1e-5,
                                                      .rope = rope});
  config.names.attention_out_norm = "post_attention_layernorm";
  config.names.mlp_out_norm = "post_feedforward_layernorm";
  ReadAttentionBias(settings, config);
  for (LayerConfig& layer : config.layers) {
    layer.block = Block::kPostNorm;
    layer.attention.qk_norm = HeadNorm::kAllHeads;
  }
  config.eos_tokens = {50279};
  return config;
}

}  // namespace

DecoderConfig Olmo2(Settings& settings) { return OlmoRelative(settings, {}); }

DecoderConfig Olmo3(Settings& settings) {
  DecoderConfig config =
      OlmoRelative(settings, {.theta = kOlmo3Theta, .sliding_theta = kOlmo3Theta});
  AssignPeriodicWindows(settings, /*period=*/4, config);
  // transformers 4 gives rope_theta to all layers, and transformers 5 only to those without window.
  if (settings.Number("rope_theta", kOlmo3Theta, 2, 1e30) != kOlmo3Theta &&
      !settings.Section("rope_parameters").Section("sliding_attention").Has("rope_theta")) {
    settings.RefuseUnsupported("rope_theta",
                               "releases of transformers disagree on which layers use it; give "
                               "rope_parameters.sliding_attention.rope_theta too");
  }
  return config;
}

}  // namespace kvrelay::families
