// Qwen3.5, in which most layers have a Gated DeltaNet in place of attention.
#include <algorithm>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {
namespace {

constexpr int kMaxConvWidth = 16;

DeltaNetConfig ReadDeltaNet(Settings& settings) {
  const DeltaNetConfig config{
      .num_key_heads = settings.Int("linear_num_key_heads", 16, 1, kMaxHeads),
      .num_heads = settings.Int("linear_num_value_heads", 32, 1, kMaxHeads),
      .key_dim = settings.Int("linear_key_head_dim", 128, 1, kMaxHeadDim),
      .value_dim = settings.Int("linear_value_head_dim", 128, 1, kMaxHeadDim),
      .conv_width = settings.Int("linear_conv_kernel_dim", 4, 2, kMaxConvWidth)};
  if (config.num_heads % config.num_key_heads != 0) {
    settings.Refuse("linear_num_key_heads", Cat(config.num_heads, " value heads cannot share ",
                                                config.num_key_heads, " key heads evenly"));
  }
  if (const int64_t size_bytes = config.shape().size_bytes();
      size_bytes > RecurrentShape::kMaxBytes) {
    settings.RefuseUnsupported(
        "linear_num_value_heads",
        Cat("with these heads a layer's recurrent state takes ", FormatBytes(size_bytes),
            ", and the limit is ", FormatBytes(RecurrentShape::kMaxBytes)));
  }
  return config;
}

// Whether each layer is recurrent.
std::vector<bool> ReadRecurrentLayers(Settings& settings, int num_layers) {
  std::vector<bool> recurs(num_layers);
  const bool has_types = settings.Has("layer_types");
  if (!has_types) {
    const int period = settings.Int("full_attention_interval", 4);
    for (int i = 0; i < num_layers; ++i) recurs[i] = (i + 1) % period != 0;
  } else if (const auto types = settings.Texts("layer_types"); std::ssize(types) != num_layers) {
    settings.Refuse("layer_types", Cat("num_hidden_layers is ", num_layers));
  } else {
    for (int i = 0; i < num_layers; ++i) {
      recurs[i] = types[i] == "linear_attention";
      if (recurs[i] || types[i] == "full_attention") continue;
      settings.RefuseUnsupported("layer_types", Cat("its \"", types[i], "\" is neither ",
                                                    "full_attention nor linear_attention"));
    }
  }
  if (std::find(recurs.begin(), recurs.end(), false) == recurs.end()) {
    settings.RefuseUnsupported(
        has_types ? "layer_types" : "full_attention_interval",
        Cat("at least one of the ", num_layers, " layers must have full attention"));
  }
  return recurs;
}

DecoderConfig Qwen3_5Relative(Settings& settings, LlamaFamily family) {
  family.vocab_size = 248320;
  family.num_heads = 16;
  family.head_dim = 256;
  family.max_positions = 32768;
  family.rope = {.partial_rotary_factor = 0.25, .is_multimodal = true};
  DecoderConfig config = ReadLlamaRelative(settings, family);
  config.norm.offset = 1;
  // Releases of the text model alone keep the names that it has as a tower. "mtp." is a head that
  // predicts several tokens.
  NameAsTextTower(settings, {"visual.", "mtp."}, config);
  ReadAttentionBias(settings, config);
  if (config.layers.front().feed_forward.activation != Activation::kSilu) {
    settings.RefuseUnsupported("hidden_act", "the convolution of a recurrent layer has only silu");
  }
  if (config.ropes.front().type == Rope::Type::kLongRope) {
    settings.RefuseUnsupported(settings.Has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                               "longrope is not supported with recurrent layers");
  }
  const DeltaNetConfig delta_net = ReadDeltaNet(settings);
  const std::vector<bool> recurs = ReadRecurrentLayers(settings, config.num_layers());
  for (int i = 0; i < config.num_layers(); ++i) {
    LayerConfig& layer = config.layers[i];
    layer.attention.qk_norm = HeadNorm::kShared;
    layer.attention.is_gated = true;
    if (recurs[i]) layer.delta_net = delta_net;
  }
  return config;
}

DecoderConfig Qwen3_5Tower(Settings& settings, std::string_view type,
                           DecoderConfig (*read)(Settings&)) {
  Settings text = TextSettings(settings, {type});
  DecoderConfig config = read(text);
  config.tied_head = settings.Flag("tie_word_embeddings", false);
  return config;
}

}  // namespace

DecoderConfig Qwen3_5Text(Settings& settings) {
  return Qwen3_5Relative(settings, {.mlp_size = 12288, .num_kv_heads = 4});
}

DecoderConfig Qwen3_5MoeText(Settings& settings) {
  DecoderConfig config =
      Qwen3_5Relative(settings, {.hidden_size = 2048, .num_layers = 40, .num_kv_heads = 2});
  UseExperts(ReadRouting(settings, 256, 8), config);
  config.names.mlp_in = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"};
  config.names.mlp_out = "mlp.shared_expert.down_proj";
  const int expert_size = settings.Int("moe_intermediate_size", 512);
  const int shared_size = settings.Int("shared_expert_intermediate_size", 512);
  for (LayerConfig& layer : config.layers) {
    layer.feed_forward.size = expert_size;
    layer.feed_forward.shared = SharedMlp::kGated;
    layer.feed_forward.shared_size = shared_size;
  }
  return config;
}

DecoderConfig Qwen3_5(Settings& settings) {
  return Qwen3_5Tower(settings, "qwen3_5_text", Qwen3_5Text);
}

DecoderConfig Qwen3_5Moe(Settings& settings) {
  return Qwen3_5Tower(settings, "qwen3_5_moe_text", Qwen3_5MoeText);
}

}  // namespace kvrelay::families
