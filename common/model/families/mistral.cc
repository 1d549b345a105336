#include "common/model/families/families.h"
#include "common/model/families/llama_family.h"

namespace kvrelay::families {

DecoderConfig Mistral(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(
      settings,
      {.vocab_size = 32000, .mlp_size = 14336, .num_kv_heads = 8, .max_positions = 131072});
  AssignWindows(
      settings, ReadWindow(settings), [](int) { return true; }, config);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Ministral3(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 131072,
                                                      .mlp_size = 14336,
                                                      .num_layers = 34,
                                                      .num_kv_heads = 8,
                                                      .head_dim = 128,
                                                      .max_positions = 262144,
                                                      .epsilon = 1e-5});
  config.query_scaling = ReadQueryScaling(settings);
  ReadUniformWindow(settings, config);
  config.eos_tokens = {2};
  return config;
}

DecoderConfig Mixtral(Settings& settings) {
  DecoderConfig config = ReadLlamaRelative(settings, {.vocab_size = 32000,
                                                      .mlp_size = 14336,
                                                      .num_kv_heads = 8,
                                                      .max_positions = 131072,
                                                      .epsilon = 1e-5,
                                                      .rope = {.theta = 1e6}});
  UseExperts(ReadRouting(settings, 8, 2), config);
  ReadUniformWindow(settings, config);
  config.eos_tokens = {2};
  return config;
}

// The multimodal Mistral Small 3 and Ministral 3.
DecoderConfig Mistral3(Settings& settings) {
  if (!settings.Has("text_config")) settings.Refuse("text_config", "this model type needs it");
  Settings text = TextSettings(settings, {"mistral", "ministral", "ministral3"});
  const std::string type = text.Text("model_type", "mistral");
  if (type == "mistral" && !text.IsNull("sliding_window") && text.Has("layer_types")) {
    text.RefuseUnsupported("layer_types", "transformers ignores it unless the type is ministral");
  }
  DecoderConfig config = type == "ministral3" ? Ministral3(text) : Mistral(text);
  NameAsTextTower(text, {"vision_tower.", "multi_modal_projector."}, config);
  config.tied_head = settings.Flag("tie_word_embeddings", true);
  return config;
}

}  // namespace kvrelay::families
