#include "common/model/config.h"

#include <algorithm>
#include <set>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/architectures.h"
#include "common/model/quantized/scheme.h"
#include "common/model/settings.h"

namespace kvrelay {
namespace {

constexpr std::string_view kEosKey = "eos_token_id";

void RefuseOtherKindsOfModel(Settings& settings) {
  for (const std::string& name : settings.Texts("configuration_files")) {
    if (name == "config.json" || !name.starts_with("config.") || !name.ends_with(".json")) continue;
    settings.RefuseUnsupported(
        "configuration_files",
        Cat("a config that depends on the version of transformers is not supported; replace "
            "config.json with the one to use, such as ",
            name, ", less this key"));
  }
  if (!settings.Flag("is_causal", true)) {
    settings.RefuseUnsupported("is_causal", "only causal attention is supported");
  }
}

// Drops the tokens that the model cannot produce. The result is sorted and has no duplicates.
std::vector<Token> WithinVocabulary(const std::vector<Token>& eos_tokens, int vocab_size) {
  std::vector<Token> kept;
  for (const Token token : std::set(eos_tokens.begin(), eos_tokens.end())) {
    if (token >= 0 && token < vocab_size) {
      kept.push_back(token);
    } else {
      LogWarning("ignoring ", kEosKey, " ", token, ": the vocabulary has ", vocab_size, " tokens");
    }
  }
  return kept;
}

}  // namespace

std::vector<LayerShape> DecoderConfig::LayerShapes() const {
  std::vector<LayerShape> shapes(layers.size());
  std::ranges::transform(layers, shapes.begin(), &LayerConfig::shape);
  return shapes;
}

DecoderConfig DecoderConfig::OfRank(Shard shard) const {
  DecoderConfig config = *this;
  config.rank = shard;
  const auto cut = [shard](auto&... sizes) { ((sizes = shard.SizeOf(sizes)), ...); };
  for (LayerConfig& layer : config.layers) {
    cut(layer.attention.num_heads, layer.attention.num_kv_heads);
    cut(layer.feed_forward.size, layer.feed_forward.shared_size);
    if (layer.delta_net) cut(layer.delta_net->num_key_heads, layer.delta_net->num_heads);
  }
  return config;
}

SlidingWindow DecoderConfig::sliding_window() const {
  if (is_hybrid()) return {};
  // How far back each layer's KV is read, by that layer or by those that share it.
  std::vector<int> reach(layers.size());
  for (int layer = 0; layer < num_layers(); ++layer) {
    const AttentionConfig& attention = layers[layer].attention;
    int& farthest = reach[attention.kv_source.value_or(layer)];
    farthest = std::max(farthest, attention.window > 0 ? attention.window : max_context);
  }
  SlidingWindow window;
  for (const int size : reach) {
    window.layers.push_back(size > 0 && size < max_context);
    if (window.layers.back()) window.size = std::max(window.size, size);
  }
  return window.size > 0 ? window : SlidingWindow();
}

bool DecoderConfig::is_hybrid() const {
  return std::ranges::any_of(LayerShapes(), &LayerShape::is_recurrent);
}

const AttentionConfig& DecoderConfig::first_attention() const {
  return std::ranges::find_if(layers, [](const LayerConfig& each) { return !each.delta_net; })
      ->attention;
}

bool DecoderConfig::CanSplitAt(int layer) const {
  return std::all_of(layers.begin() + layer, layers.end(), [layer](const LayerConfig& each) {
    return each.attention.kv_source.value_or(layer) >= layer;
  });
}

absl::Status CheckArchitecture(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(Settings settings, Settings::Open(files, "config.json"));
  RefuseOtherKindsOfModel(settings);
  ReadArchitecture(settings);
  KVRELAY_RETURN_IF_ERROR(settings.status());
  return ReadQuantizationScheme(files).status();
}

absl::StatusOr<DecoderConfig> ReadDecoderConfig(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(Settings settings, Settings::Open(files, "config.json"));
  RefuseOtherKindsOfModel(settings);
  DecoderConfig config = ReadArchitecture(settings);

  constexpr std::string_view kGenerationFile = "generation_config.json";
  KVRELAY_ASSIGN_OR_RETURN(Json generation_json, files.ReadOptionalObject(kGenerationFile));
  Settings generation(std::move(generation_json), files.PathOf(kGenerationFile));
  std::vector<Token> eos_tokens = generation.Ints(kEosKey);
  KVRELAY_RETURN_IF_ERROR(generation.status());
  for (const Token token : settings.Ints(kEosKey)) eos_tokens.push_back(token);
  KVRELAY_RETURN_IF_ERROR(settings.status());
  // The architecture's default is for checkpoints that say nothing at all.
  if (eos_tokens.empty() && !settings.IsNull(kEosKey)) eos_tokens = config.eos_tokens;
  config.eos_tokens = WithinVocabulary(eos_tokens, config.vocab_size);
  // A malformed id is ignored, because the model runs without one.
  const std::vector<Token> bos = (files.is_folder() ? settings : generation).Ints("bos_token_id");
  if (bos.size() == 1 && bos[0] >= 0 && bos[0] < config.vocab_size) config.bos_token = bos[0];
  return config;
}

}  // namespace kvrelay
