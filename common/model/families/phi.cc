#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {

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
                                                      .rope = {.partial_rotary_factor = 0.5}});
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
  DecoderConfig config =
      ReadLlamaRelative(settings, {.vocab_size = 32064,
                                   .hidden_size = 3072,
                                   .mlp_size = 8192,
                                   .max_positions = 4096,
                                   .epsilon = 1e-5,
                                   .rope = {.partial_rotary_factor = 1, .is_phi3 = true}});
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.mlp_in = {"mlp.gate_up_proj"};
  ReadUniformWindow(settings, config);
  config.eos_tokens = {32000};
  return config;
}

}  // namespace kvrelay::families
