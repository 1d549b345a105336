#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {

DecoderConfig StableLm(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 50304,
                                                      .hidden_size = 2560,
                                                      .mlp_size = 6912,
                                                      .num_kv_heads = 32,
                                                      .max_positions = 4096,
                                                      .epsilon_key = "layer_norm_eps",
                                                      .epsilon = 1e-5,
                                                      .rope = {.partial_rotary_factor = 0.25}});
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

}  // namespace kvrelay::families
