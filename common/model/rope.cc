#include "common/model/rope.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/status.h"
#include "common/model/settings.h"

namespace kvrelay {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kMaxFactor = 1e6;

double ReadTheta(Settings& settings, double fallback) {
  return settings.Number("rope_theta", fallback, 2, 1e30);
}

double RequiredNumber(Settings& scaling, std::string_view key, double min) {
  if (!scaling.Has(key)) scaling.Refuse(key, "this RoPE type needs it");
  return scaling.Number(key, 1, min, kMaxFactor);
}

void RefusePartialRotation(Settings& settings) {
  if (settings.Number("partial_rotary_factor", 1, 0, 1) != 1) {
    settings.RefuseUnsupported("partial_rotary_factor", "only whole heads can be rotated");
  }
}

// The object that holds the type and its options. As in transformers, rope_scaling comes first.
Settings ChooseSection(Settings& config) {
  Settings scaling = config.Section("rope_scaling");
  Settings section = scaling.Keys().empty() ? config.Section("rope_parameters") : scaling;
  for (const std::string& key : section.Keys()) {
    if (key.ends_with("_attention")) {
      section.RefuseUnsupported(key, "all layers must share their RoPE settings");
    }
  }
  return section;
}

void ReadLlama3(Settings& scaling, Rope& rope) {
  rope.type = Rope::Type::kLlama3;
  rope.factor = RequiredNumber(scaling, "factor", 1);
  rope.few_turns = RequiredNumber(scaling, "low_freq_factor", 1e-6);
  rope.many_turns = RequiredNumber(scaling, "high_freq_factor", 1e-6);
  if (rope.many_turns < rope.few_turns) {
    scaling.Refuse("high_freq_factor", "it must not be less than low_freq_factor");
  }
}

void ReadYarn(Settings& scaling, int max_position_embeddings, Rope& rope) {
  // To transformers, 0 means unset in these options.
  const auto option = [&](std::string_view key, double fallback) {
    const double value = scaling.Number(key, 0, 0, kMaxFactor);
    return value == 0 ? fallback : value;
  };
  rope.type = Rope::Type::kYarn;
  rope.factor = scaling.IsNull("factor")
                    ? static_cast<double>(max_position_embeddings) / rope.original_context
                    : RequiredNumber(scaling, "factor", 1);
  rope.few_turns = option("beta_slow", 1);
  rope.many_turns = option("beta_fast", 32);
  if (rope.many_turns < rope.few_turns) {
    scaling.Refuse("beta_fast", "it must not be less than beta_slow");
  }
  rope.truncate = scaling.Flag("truncate", !scaling.IsNull("truncate"));

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0));
  };
  const double mscale = option("mscale", 0);
  const double mscale_all_dim = option("mscale_all_dim", 0);
  const double implied =
      mscale != 0 && mscale_all_dim != 0 ? gain(mscale) / gain(mscale_all_dim) : gain(1);
  rope.magnitude = scaling.Number("attention_factor", implied, 1e-3, 1e3);
}

float Llama3Frequency(const Rope& rope, float frequency) {
  const auto factor = static_cast<float>(rope.factor);
  const float wavelength = 1 / frequency * static_cast<float>(kTurn);
  if (wavelength <= static_cast<float>(rope.original_context / rope.many_turns)) return frequency;
  if (wavelength > static_cast<float>(rope.original_context / rope.few_turns)) {
    return frequency / factor;
  }
  const float turns = 1 / wavelength * static_cast<float>(rope.original_context);
  const float kept = (turns - static_cast<float>(rope.few_turns)) /
                     static_cast<float>(rope.many_turns - rope.few_turns);
  return (1 - kept) * frequency / factor + kept * frequency;
}

// The share of frequency `index` that YaRN leaves unscaled. It falls linearly with the index.
float YarnKeptShare(const Rope& rope, int head_dim, int index) {
  const auto index_making = [&](double turns) {
    return head_dim * std::log(rope.original_context / (turns * kTurn)) /
           (2 * std::log(rope.theta));
  };
  double first = index_making(rope.many_turns);
  double last = index_making(rope.few_turns);
  first = std::max(rope.truncate ? std::floor(first) : first, 0.0);
  last = std::min(rope.truncate ? std::ceil(last) : last, head_dim - 1.0);
  const auto width = static_cast<float>(last == first ? 0.001 : last - first);
  return 1 - std::clamp((static_cast<float>(index) - static_cast<float>(first)) / width, 0.f, 1.f);
}

float Frequency(const Rope& rope, int head_dim, int index) {
  // Rounding a double power gives the same float with every C library; powf would not.
  const double base = static_cast<float>(rope.theta);
  const double exponent = static_cast<float>(2 * index) / static_cast<float>(head_dim);
  const auto period = static_cast<float>(std::pow(base, exponent));
  const auto factor = static_cast<float>(rope.factor);
  if (rope.type == Rope::Type::kLlama3) return Llama3Frequency(rope, 1 / period);
  if (rope.type == Rope::Type::kYarn) {
    const float kept = YarnKeptShare(rope, head_dim, index);
    return 1 / (factor * period) * (1 - kept) + 1 / period * kept;
  }
  return 1 / period / factor;
}

}  // namespace

Rope ReadRope(Settings& config, int max_position_embeddings) {
  Settings scaling = ChooseSection(config);
  RefusePartialRotation(config);
  RefusePartialRotation(scaling);

  Rope rope;
  rope.theta = ReadTheta(scaling, ReadTheta(config, rope.theta));
  // Adding rope_scaling to a new-style config makes transformers drop its theta without a word.
  if (Settings parameters = config.Section("rope_parameters");
      ReadTheta(parameters, rope.theta) != rope.theta) {
    parameters.Refuse("rope_theta", Cat("rope_scaling overrides it with ", rope.theta,
                                        "; keep all RoPE settings in rope_parameters"));
  }
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_context = config.Int(kOriginal, scaling.Int(kOriginal, max_position_embeddings));

  const std::string_view type_key = scaling.Has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.Text(type_key, "default");
  if (type == "linear") {
    rope.type = Rope::Type::kLinear;
    rope.factor = RequiredNumber(scaling, "factor", 1);
  } else if (type == "llama3") {
    ReadLlama3(scaling, rope);
  } else if (type == "yarn") {
    ReadYarn(scaling, max_position_embeddings, rope);
  } else if (type != "default") {
    scaling.RefuseUnsupported(type_key, "the RoPE types are default, linear, llama3 and yarn");
  } else if (!scaling.Has(type_key) && scaling.Has("factor")) {
    scaling.Refuse("factor", "no rope_type says how to apply it");
  }
  return rope;
}

int ScaledContext(const Rope& rope, int max_position_embeddings) {
  // A llama3 factor is no ratio of contexts: Llama 3.2 stretches 8,192 to 131,072 with 32.
  if (rope.type != Rope::Type::kLinear && rope.type != Rope::Type::kYarn) {
    return max_position_embeddings;
  }
  return static_cast<int>(std::clamp<double>(rope.original_context * rope.factor,
                                             max_position_embeddings, Settings::kMaxInt));
}

std::vector<float> RopeFrequencies(const Rope& rope, int head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) frequencies[i] = Frequency(rope, head_dim, i);
  return frequencies;
}

std::string Describe(const Rope& rope) {
  const std::string theta = absl::StrFormat("theta=%.9g", rope.theta);
  const std::string scaled = absl::StrFormat("%s factor=%.9g", theta, rope.factor);
  const std::string blended =
      absl::StrFormat("%s original_context=%d turns=%.9g..%.9g", scaled, rope.original_context,
                      rope.few_turns, rope.many_turns);
  switch (rope.type) {
    case Rope::Type::kLinear:
      return Cat("linear ", scaled);
    case Rope::Type::kLlama3:
      return Cat("llama3 ", blended);
    case Rope::Type::kYarn:
      return absl::StrFormat("yarn %s truncate=%d magnitude=%.9g", blended, rope.truncate,
                             rope.magnitude);
    case Rope::Type::kDefault:
      break;
  }
  return Cat("default ", theta);
}

}  // namespace kvrelay
