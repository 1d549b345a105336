#include "common/base/status.h"
#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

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

}  // namespace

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

}  // namespace kvrelay::families
