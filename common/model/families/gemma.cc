#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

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

// Null means no cap; absent means the default one.
double ReadCap(Settings& settings, std::string_view key, double fallback) {
  return settings.IsNull(key) ? 0 : settings.Number(key, fallback, 1e-3, 1e6);
}

// Gemma 2 and 3.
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
  AssignPeriodicWindows(settings, period, config);
  return config;
}

// transformers ignores this cap, so there is no telling whether the model was trained with it.
void RefuseIgnoredCap(Settings& settings, std::string_view key) {
  if (settings.Has(key)) {
    settings.RefuseUnsupported(key, "transformers ignores it in this model type; set it to null");
  }
}

}  // namespace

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

DecoderConfig Gemma2(Settings& settings) {
  DecoderConfig config =
      LaterGemma(settings, {.vocab_size = 256000, .max_positions = 8192}, /*period=*/2);
  const double score_cap = ReadCap(settings, "attn_logit_softcapping", 50);
  for (LayerConfig& layer : config.layers) layer.attention.score_cap = score_cap;
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 30);
  return config;
}

DecoderConfig Gemma3Text(Settings& settings) {
  const RopeDialect rope{.theta = 1e6,
                         .sliding_theta = settings.Number("rope_local_base_freq", 1e4, 2, 1e30)};
  DecoderConfig config =
      LaterGemma(settings, {.vocab_size = 262208, .max_positions = 131072, .rope = rope},
                 settings.Int("sliding_window_pattern", 6));
  for (LayerConfig& layer : config.layers) layer.attention.qk_norm = HeadNorm::kShared;
  config.logit_cap = ReadCap(settings, "final_logit_softcapping", 0);
  RefuseIgnoredCap(settings, "attn_logit_softcapping");
  return config;
}

// The multimodal Gemma 3.
DecoderConfig Gemma3(Settings& settings) {
  Settings text = TextSettings(settings, {"gemma3_text"});
  RefuseIgnoredCap(text, "final_logit_softcapping");
  DecoderConfig config = Gemma3Text(text);
  NameAsTextTower(text, {"vision_tower.", "multi_modal_projector."}, config);
  config.tied_head = settings.Flag("tie_word_embeddings", true);
  return config;
}

}  // namespace kvrelay::families
