#include "common/model/fingerprint.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <openssl/sha.h>
#include <xxhash.h>

#include <algorithm>
#include <map>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/model/model.h"
#include "kernels/calibrated_int4.h"

namespace kvrelay {
namespace {

// If the sequences in some KV differ in their LongRoPE factors, its fingerprint ends with this text
// and then an S or an L for each sequence.
constexpr std::string_view kMixedFactors = " sequences=";

const char* ActivationName(Activation activation) {
  if (activation == Activation::kClampedSwiglu) return "clamped_swiglu";
  return activation == Activation::kSilu ? "silu" : "gelu_tanh";
}

std::string DescribeWindows(const DecoderConfig& config) {
  std::vector<int> windows;
  for (const LayerConfig& layer : config.layers) windows.push_back(layer.attention.window);
  if (std::ranges::count(windows, windows.front()) != std::ssize(windows)) {
    return absl::StrJoin(windows, ",");
  }
  return windows.front() == 0 ? "none" : Cat(windows.front());
}

// Empty for a model that has no RoPE at all.
std::vector<int> LayersWithoutRope(const DecoderConfig& config) {
  std::vector<int> layers;
  for (int i = 0; i < config.num_layers() && !config.ropes.empty(); ++i) {
    const Rope& rope = config.ropes[config.layers[i].attention.rope_index];
    if (rope.type == Rope::Type::kNone) layers.push_back(i);
  }
  return layers;
}

// The layers that attend to the KV of others, each with its source.
std::vector<std::string> SharedKvLayers(const DecoderConfig& config) {
  std::vector<std::string> layers;
  for (int i = 0; i < config.num_layers(); ++i) {
    if (const auto source = config.layers[i].attention.kv_source)
      layers.push_back(Cat(i, ":", *source));
  }
  return layers;
}

// The first layer stands for all here, except in what a line below lists by layer. Options that add
// or remove tensors are left out, because they change the digest of the weights. Any other option
// appears only for the models that use it, so that adding one changes no other model's text.
std::string DescribeArchitecture(const DecoderConfig& config) {
  const AttentionConfig& attention = config.first_attention();
  const Activation activation = config.layers.front().feed_forward.activation;
  std::string text =
      absl::StrFormat("%s norm_epsilon=%.9g activation=%s scale_scores=%d window=%s",
                      config.model_type, config.norm.epsilon, ActivationName(activation),
                      attention.scale_scores, DescribeWindows(config));
  if (attention.score_dim > 0) absl::StrAppendFormat(&text, " score_dim=%.9g", attention.score_dim);
  if (attention.score_cap > 0) absl::StrAppendFormat(&text, " score_cap=%.9g", attention.score_cap);
  if (config.input_scale != 1 || config.residual_scale != 1) {
    absl::StrAppendFormat(&text, " input_scale=%.9g residual_scale=%.9g", config.input_scale,
                          config.residual_scale);
  }
  if (const QueryScaling& scaling = config.query_scaling; scaling.beta != 0) {
    absl::StrAppendFormat(&text, " query_scaling=%.7g/%d", scaling.beta, scaling.period);
  }
  const auto sparse = std::ranges::find_if(
      config.layers, [](const LayerConfig& layer) { return layer.feed_forward.has_experts(); });
  if (sparse != config.layers.end()) {
    const Routing& routing = sparse->feed_forward.routing;
    absl::StrAppendFormat(&text, " experts=%d/%d renormalizes=%d", routing.num_active,
                          routing.num_experts, routing.renormalizes);
  }
  if (const std::vector<int> layers = LayersWithoutRope(config); !layers.empty()) {
    text += Cat(" no_rope=", absl::StrJoin(layers, ","));
  }
  if (const std::vector<std::string> layers = SharedKvLayers(config); !layers.empty()) {
    text += Cat(" shared_kv=", absl::StrJoin(layers, ","));
  }
  return text;
}

std::string DescribeRopes(const DecoderConfig& config) {
  if (config.ropes.empty()) return "none";
  if (config.ropes.size() == 1 || config.ropes[1].type == Rope::Type::kNone) {
    return Describe(config.ropes[0]);
  }
  return Cat(Describe(config.ropes[0]), ", in windows ", Describe(config.ropes[1]));
}

// The heads of a layer, unless they are those of `usual`.
std::string DescribeOtherHeads(const LayerConfig& layer, const AttentionConfig& usual) {
  if (const std::optional<DeltaNetConfig>& net = layer.delta_net) {
    return absl::StrFormat("delta_net(keys=%dx%d values=%dx%d conv=%d)", net->num_key_heads,
                           net->key_dim, net->num_heads, net->value_dim, net->conv_width);
  }
  const AttentionConfig& own = layer.attention;
  if (own.num_kv_heads == usual.num_kv_heads && own.head_dim == usual.head_dim) return "";
  return absl::StrFormat("attention(kv_heads=%d head_dim=%d)", own.num_kv_heads, own.head_dim);
}

std::string DescribeShapes(const DecoderConfig& config) {
  const AttentionConfig& usual = config.first_attention();
  std::string text =
      absl::StrFormat("layers=%d hidden=%d heads=%d kv_heads=%d head_dim=%d mlp=%d vocab=%d",
                      config.num_layers(), config.hidden_size, usual.num_heads, usual.num_kv_heads,
                      usual.head_dim, config.layers.front().feed_forward.size, config.vocab_size);
  std::map<std::string, std::vector<int>> layers_by_heads;
  for (int i = 0; i < config.num_layers(); ++i) {
    layers_by_heads[DescribeOtherHeads(config.layers[i], usual)].push_back(i);
  }
  for (const auto& [heads, layers] : layers_by_heads) {
    if (!heads.empty()) text += Cat(" ", heads, "=", absl::StrJoin(layers, ","));
  }
  return text;
}

}  // namespace

void WeightsDigest::Add(const std::string& name, const TensorInfo& info,
                        std::span<const std::string_view> pieces) {
  std::string line = Cat(name, " ", info.encoding.name, " ", FormatShape(info.shape));
  for (const std::string_view bytes : pieces) {
    const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
    absl::StrAppendFormat(&line, " %016x%016x", hash.high64, hash.low64);
  }
  lines_[name] = line + "\n";
  if (info.encoding.blocks) quantized_encodings_.insert(info.encoding.name);
}

void WeightsDigest::Merge(WeightsDigest other) {
  lines_.merge(other.lines_);
  quantized_encodings_.merge(other.quantized_encodings_);
}

std::string WeightsDigest::QuantizedEncodings() const {
  return absl::StrJoin(quantized_encodings_, "+");
}

std::string WeightsDigest::Hex() const {
  std::string text;
  for (const auto& [name, line] : lines_) text += line;
  unsigned char digest[SHA256_DIGEST_LENGTH];
  KVRELAY_CHECK(SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest));
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), sizeof digest});
}

Fingerprint FingerprintOfKv(const ModelInfo& model, const std::vector<bool>& has_long_factors) {
  Fingerprint fingerprint = model.fingerprint;
  if (!model.long_rope) return fingerprint;
  const auto num_long = std::count(has_long_factors.begin(), has_long_factors.end(), true);
  if (num_long == 0) {
    fingerprint.rope = model.long_rope->short_rope;
  } else if (num_long == std::ssize(has_long_factors)) {
    fingerprint.rope = model.long_rope->long_rope;
  } else {
    fingerprint.rope += kMixedFactors;
    for (const bool is_long : has_long_factors) fingerprint.rope += is_long ? 'L' : 'S';
  }
  return fingerprint;
}

std::optional<std::vector<bool>> FactorsOfKv(const ModelInfo& model,
                                             const std::optional<Fingerprint>& fingerprint,
                                             std::span<const int> ends) {
  std::vector<bool> factors;
  if (!fingerprint || *fingerprint == model.fingerprint) {
    for (const int end : ends) factors.push_back(end > model.original_context());
    return factors;
  }
  if (!model.long_rope) return std::nullopt;
  const std::string& rope = fingerprint->rope;
  if (const size_t place = rope.find(kMixedFactors); place != std::string::npos) {
    for (const char set : rope.substr(place + kMixedFactors.size())) factors.push_back(set == 'L');
  } else {
    factors.assign(ends.size(), rope == model.long_rope->long_rope);
  }
  const bool fits =
      factors.size() == ends.size() && *fingerprint == FingerprintOfKv(model, factors);
  return fits ? std::optional(factors) : std::nullopt;
}

std::string QuantizerName(WeightFormat format) {
  if (format == WeightFormat::kAsStored) return "none";
  const int version = format == WeightFormat::kInt4 ? kCalibratedInt4Version : kQuantizerVersion;
  return Cat(NameOf(format), "-v", version);
}

Fingerprint MakeFingerprint(const DecoderConfig& config, const WeightsDigest& weights,
                            WeightFormat format, std::string_view calibrated_digest) {
  const std::string stored = weights.QuantizedEncodings();
  return {.architecture = DescribeArchitecture(config),
          .shapes = DescribeShapes(config),
          .rope = DescribeRopes(config),
          .weights = weights.Hex(),
          .quantization = !stored.empty()
                              ? stored
                              : Cat(QuantizerName(format), calibrated_digest.empty() ? "" : "-",
                                    calibrated_digest)};
}

}  // namespace kvrelay
