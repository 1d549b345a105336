// Gemma 4, whose windowed and global layers differ in their heads.
#include <absl/strings/numbers.h>

#include <optional>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

constexpr std::string_view kPerLayerKey = "per_layer_config";
constexpr int kMaxLayerInputSize = 4096;

// Reads the size and the number of KV heads over those that `attention` has.
void ReadOwnHeads(Settings& settings, std::string_view dim_key, int default_dim,
                  std::string_view count_key, AttentionConfig& attention) {
  attention.head_dim = settings.Int(dim_key, default_dim, 2, kMaxHeadDim);
  if (attention.head_dim % 2 != 0) settings.Refuse(dim_key, "RoPE needs heads of an even size");
  if (count_key.empty()) return;
  attention.num_kv_heads = settings.Int(count_key, attention.num_kv_heads, 1, kMaxHeads);
  if (attention.num_heads % attention.num_kv_heads != 0) {
    settings.Refuse(count_key,
                    Cat(attention.num_heads, " attention heads cannot share them evenly"));
  }
}

// The spelling of the releases. As in transformers, the number of heads counts only with
// attention_k_eq_v.
void ReadGlobalHeads(Settings& settings, DecoderConfig& config) {
  for (LayerConfig& layer : config.layers) {
    if (layer.attention.window > 0) continue;
    ReadOwnHeads(settings, "global_head_dim", 512,
                 layer.attention.values_from_keys ? "num_global_key_value_heads" : "",
                 layer.attention);
  }
}

// The spelling in which transformers saves the model again.
void ReadPerLayerHeads(Settings& settings, DecoderConfig& config) {
  Settings all = settings.Section(kPerLayerKey);
  for (const std::string& key : all.Keys()) {
    int index = 0;
    if (!absl::SimpleAtoi(key, &index) || index < 0 || index >= config.num_layers()) {
      return all.Refuse(key, Cat("the layers are numbered from 0 to ", config.num_layers() - 1));
    }
    Settings own = all.Section(key);
    for (const std::string& name : own.Keys()) {
      if (name == "head_dim" || name == "num_key_value_heads") continue;
      own.RefuseUnsupported(name, "only head_dim and num_key_value_heads may differ by layer");
    }
    AttentionConfig& attention = config.layers[index].attention;
    ReadOwnHeads(own, "head_dim", attention.head_dim, "num_key_value_heads", attention);
  }
  // Layers of one type share a RoPE, and may share KV.
  LayerShape shapes[2];
  for (const LayerConfig& layer : config.layers) {
    LayerShape& usual = shapes[layer.attention.rope_index];
    if (!usual.has_pages()) usual = layer.shape();
    if (usual != layer.shape()) {
      settings.RefuseUnsupported(kPerLayerKey, "layers of one type must have the same heads");
    }
  }
}

// Each of the last layers attends to the KV of the latest layer of its type that has its own.
void ReadSharedKv(Settings& settings, DecoderConfig& config) {
  constexpr std::string_view kKey = "num_kv_shared_layers";
  const int first_sharing = config.num_layers() - settings.Int(kKey, 0, 0, config.num_layers() - 1);
  const bool is_double_wide = settings.Flag("use_double_wide_mlp", false);
  std::optional<int> latest[2];
  for (int i = 0; i < config.num_layers(); ++i) {
    LayerConfig& layer = config.layers[i];
    std::optional<int>& source = latest[layer.attention.rope_index];
    if (i < first_sharing) {
      source = i;
      continue;
    }
    if (!source) settings.Refuse(kKey, Cat("layer ", i, " has no earlier one of its type to read"));
    layer.attention.kv_source = source;
    if (is_double_wide) layer.feed_forward.size *= 2;
    // The releases have these tensors all the same.
    for (const char* module : {"k_proj.", "v_proj.", "k_norm."}) {
      config.names.skipped.push_back(Cat("layers.", i, ".self_attn.", module));
    }
  }
}

void ReadLayerInputs(Settings& settings, DecoderConfig& config) {
  constexpr std::string_view kSizeKey = "hidden_size_per_layer_input";
  constexpr std::string_view kVocabKey = "vocab_size_per_layer_input";
  const int size =
      settings.IsNull(kSizeKey) ? 0 : settings.Int(kSizeKey, 256, 0, kMaxLayerInputSize);
  if (size == 0) return;
  config.layer_inputs = {size, settings.Int(kVocabKey, 262144)};
  if (config.layer_inputs.vocab_size < config.vocab_size) {
    settings.Refuse(kVocabKey,
                    Cat("each of the ", config.vocab_size, " tokens needs an embedding"));
  }
}

void ReadExpertsBesideMlp(Settings& settings, DecoderConfig& config) {
  const auto required = [&](std::string_view key, int max) {
    if (!settings.Has(key)) settings.Refuse(key, "enable_moe_block needs it");
    return settings.Int(key, 1, 1, max);
  };
  const Routing routing{required("num_experts", Routing::kMaxExperts),
                        required("top_k_experts", Routing::kMaxActive)};
  if (routing.num_active > routing.num_experts) {
    settings.Refuse("top_k_experts", Cat("there are only ", routing.num_experts, " experts"));
  }
  const int expert_size = required("moe_intermediate_size", Settings::kMaxInt);
  config.names.aliases = {{".experts.", ".mlp.experts."},
                          {".router.proj.", ".mlp.gate."},
                          {".router.scale", ".router.norm.weight"}};
  for (LayerConfig& layer : config.layers) {
    FeedForwardConfig& feed_forward = layer.feed_forward;
    feed_forward.routing = routing;
    feed_forward.shared = SharedMlp::kNormalized;
    feed_forward.shared_size = std::exchange(feed_forward.size, expert_size);
  }
}

}  // namespace

DecoderConfig Gemma4Text(Settings& settings) {
  DecoderConfig config =
      ReadLlamaRelative(settings, {.vocab_size = 262144,
                                   .hidden_size = 2304,
                                   .mlp_size = 9216,
                                   .num_layers = 30,
                                   .num_heads = 8,
                                   .num_kv_heads = 4,
                                   .head_dim = 256,
                                   .max_positions = 131072,
                                   .activation_key = "hidden_activation",
                                   .activation = "gelu_pytorch_tanh",
                                   .tied_head = true,
                                   .rope = {.sliding_theta = 1e4, .is_gemma4 = true}});
  config.names.attention_out_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_out_norm = "post_feedforward_layernorm";
  config.scale_embeddings = true;
  config.logit_cap = settings.Number("final_logit_softcapping", 0, 1e-3, 1e6);
  config.eos_tokens = {1};
  // "vision" concerns only the tokens of an image.
  if (settings.Text("use_bidirectional_attention", "vision") != "vision") {
    settings.RefuseUnsupported("use_bidirectional_attention", "only causal attention is supported");
  }
  ReadAttentionBias(settings, config);
  AssignPeriodicWindows(settings, /*period=*/6, config, /*default_window=*/512);
  // transformers makes the last layer global, whatever the config says.
  config.layers.back().attention.window = config.layers.back().attention.rope_index = 0;

  const bool values_from_keys = settings.Flag("attention_k_eq_v", false);
  for (LayerConfig& layer : config.layers) {
    layer.block = Block::kSandwich;
    layer.has_scalar = true;
    layer.attention.qk_norm = HeadNorm::kShared;
    layer.attention.scale_scores = false;
    layer.attention.normalizes_values = true;
    layer.attention.values_from_keys = values_from_keys && layer.attention.window == 0;
  }
  if (settings.Has(kPerLayerKey) || settings.IsNull(kPerLayerKey)) {
    ReadPerLayerHeads(settings, config);
  } else {
    ReadGlobalHeads(settings, config);
  }
  ReadSharedKv(settings, config);
  ReadLayerInputs(settings, config);
  if (settings.Flag("enable_moe_block", false)) ReadExpertsBesideMlp(settings, config);
  return config;
}

// The multimodal Gemma 4.
DecoderConfig Gemma4(Settings& settings) {
  Settings text = TextSettings(settings, {"gemma4_text"});
  DecoderConfig config = Gemma4Text(text);
  NameAsTextTower(text, {"vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."}, config);
  config.tied_head = settings.Flag("tie_word_embeddings", true);
  return config;
}

}  // namespace kvrelay::families
