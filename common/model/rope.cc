#include "common/model/rope.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/status.h"
#include "common/model/settings.h"

namespace kvrelay {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kMaxFactor = 1e6;
constexpr std::string_view kOriginalKey = "original_max_position_embeddings";
constexpr std::string_view kBetaKey = "llama_4_scaling_beta";
constexpr std::string_view kPartialKey = "partial_rotary_factor";

double ReadTheta(Settings& settings, double fallback) {
  return settings.Number("rope_theta", fallback, 2, 1e30);
}

double RequiredNumber(Settings& scaling, std::string_view key, double min) {
  if (!scaling.Has(key)) scaling.Refuse(key, "this RoPE type needs it");
  return scaling.Number(key, 1, min, kMaxFactor);
}

int RotatedDim(const Rope& rope, int head_dim) {
  if (rope.type == Rope::Type::kNone) return 0;
  return rope.partial_dim > 0 ? rope.partial_dim : head_dim;
}

int ReadPartialDim(Settings& config, Settings& scaling, const RopeDialect& dialect) {
  const bool may_be_partial = dialect.partial_rotary_factor > 0;
  Settings& source = scaling.Has(kPartialKey) ? scaling : config;
  const double share =
      source.Number(kPartialKey, may_be_partial ? dialect.partial_rotary_factor : 1, 0, 1);
  if (share == 1) return 0;
  const int dim = static_cast<int>(dialect.head_dim * share);
  if (!may_be_partial) {
    source.RefuseUnsupported(kPartialKey, "this model type rotates only whole heads");
  } else if (dim == 0 || dim % 2 != 0) {
    source.Refuse(kPartialKey, Cat("RoPE turns pairs, and that leaves it ", dim, " of a head's ",
                                   dialect.head_dim, " elements"));
  }
  return dim;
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

std::vector<double> ReadFactors(Settings& scaling, std::string_view key, int num_frequencies) {
  std::vector<double> factors = scaling.Numbers(key, 1 / kMaxFactor, kMaxFactor);
  if (std::ssize(factors) != num_frequencies) {
    scaling.Refuse(key, Cat("it needs a factor for each of ", num_frequencies, " frequencies"));
  }
  return factors;
}

void ReadLongRope(Settings& scaling, const RopeDialect& dialect, Rope& rope) {
  rope.type = Rope::Type::kLongRope;
  const int num_frequencies = RotatedDim(rope, dialect.head_dim) / 2;
  rope.short_factors = ReadFactors(scaling, "short_factor", num_frequencies);
  rope.long_factors = ReadFactors(scaling, "long_factor", num_frequencies);
  for (const std::string_view key : {"short_mscale", "long_mscale"}) {
    if (scaling.Has(key)) scaling.RefuseUnsupported(key, "only attention_factor is supported");
  }
  const double original = std::max(rope.original_context, 2);
  const double stretch =
      scaling.Number("factor", dialect.max_position_embeddings / original, 0, kMaxFactor);
  const double implied = std::sqrt(1 + std::log(std::max(stretch, 1.0)) / std::log(original));
  rope.magnitude = scaling.Number("attention_factor", implied, 1e-3, 1e3);
}

// Fills in the fields of `rope` that depend on its type. The others must be set already.
void ReadScaling(Settings& scaling, const RopeDialect& dialect, Rope& rope) {
  const std::string_view type_key = scaling.Has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.Text(type_key, "default");
  if (type == "default" || (dialect.is_multimodal && type == "mrope")) {
    if (!scaling.Has(type_key) && scaling.Has("factor")) {
      scaling.Refuse("factor", "no rope_type says how to apply it");
    }
  } else if (type == "longrope" || (dialect.is_phi3 && (type == "su" || type == "yarn"))) {
    ReadLongRope(scaling, dialect, rope);
  } else if (dialect.is_phi3) {
    scaling.RefuseUnsupported(type_key, "the RoPE types of phi3 are default and longrope");
  } else if (type == "linear") {
    rope.type = Rope::Type::kLinear;
    rope.factor = RequiredNumber(scaling, "factor", 1);
  } else if (type == "llama3") {
    ReadLlama3(scaling, rope);
  } else if (type == "yarn") {
    ReadYarn(scaling, dialect.max_position_embeddings, rope);
  } else {
    scaling.RefuseUnsupported(type_key,
                              "the RoPE types are default, linear, llama3, yarn and longrope");
  }
}

Rope ReadLayerRope(Settings& config, Settings scaling, double theta, const RopeDialect& dialect) {
  Rope rope{.theta = ReadTheta(scaling, theta),
            .partial_dim = ReadPartialDim(config, scaling, dialect),
            .original_context = scaling.Int(kOriginalKey, dialect.max_position_embeddings)};
  ReadScaling(scaling, dialect, rope);
  if (rope.type == Rope::Type::kLongRope) {
    scaling.RefuseUnsupported("rope_type", "longrope must serve all layers");
  }
  return rope;
}

Rope ReadGemma4Rope(Settings& parameters, std::string_view key) {
  if (!parameters.Has(key)) parameters.Refuse(key, "this model type needs it");
  Settings scaling = parameters.Section(key);
  if (!scaling.Has("rope_theta")) scaling.Refuse("rope_theta", "this model type needs it");
  Rope rope{.theta = ReadTheta(scaling, 1e4)};
  const std::string type = scaling.Text("rope_type", "");
  if (type == "proportional") {
    rope.type = Rope::Type::kProportional;
    rope.factor = scaling.Number("factor", 1, 1, kMaxFactor);
    rope.proportion = scaling.Number(kPartialKey, 1, 0, 1);
  } else if (type != "default") {
    scaling.RefuseUnsupported("rope_type",
                              "the RoPE types of Gemma 4 are default and proportional");
  } else if (scaling.Number(kPartialKey, 1, 0, 1) != 1) {
    scaling.RefuseUnsupported(kPartialKey, "only the type proportional rotates part of a head");
  }
  return rope;
}

LayerRopes ReadGemma4Ropes(Settings& config) {
  for (const std::string_view key :
       {std::string_view("rope_scaling"), std::string_view("rope_theta"), kPartialKey}) {
    if (config.Has(key)) config.RefuseUnsupported(key, "keep all RoPE settings in rope_parameters");
  }
  if (!config.Has("rope_parameters")) {
    return {.full = {.type = Rope::Type::kProportional, .theta = 1e6, .proportion = 0.25}};
  }
  Settings parameters = config.Section("rope_parameters");
  return {.full = ReadGemma4Rope(parameters, "full_attention"),
          .sliding = ReadGemma4Rope(parameters, "sliding_attention")};
}

const std::vector<double>& ChosenFactors(const Rope& rope, bool is_long) {
  return is_long ? rope.long_factors : rope.short_factors;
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
float YarnKeptShare(const Rope& rope, int dim, int index) {
  const auto index_making = [&](double turns) {
    return dim * std::log(rope.original_context / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  double first = index_making(rope.many_turns);
  double last = index_making(rope.few_turns);
  first = std::max(rope.truncate ? std::floor(first) : first, 0.0);
  last = std::min(rope.truncate ? std::ceil(last) : last, dim - 1.0);
  const auto width = static_cast<float>(last == first ? 0.001 : last - first);
  return 1 - std::clamp((static_cast<float>(index) - static_cast<float>(first)) / width, 0.f, 1.f);
}

float Frequency(const Rope& rope, int dim, int index, bool is_long) {
  // Rounding a double power gives the same float with every C library; powf would not.
  const double base = static_cast<float>(rope.theta);
  const double exponent = static_cast<float>(2 * index) / static_cast<float>(dim);
  const auto period = static_cast<float>(std::pow(base, exponent));
  const auto factor = static_cast<float>(rope.factor);
  if (rope.type == Rope::Type::kLlama3) return Llama3Frequency(rope, 1 / period);
  if (rope.type == Rope::Type::kYarn) {
    const float kept = YarnKeptShare(rope, dim, index);
    return 1 / (factor * period) * (1 - kept) + 1 / period * kept;
  }
  if (rope.type == Rope::Type::kLongRope) {
    return 1 / (static_cast<float>(ChosenFactors(rope, is_long)[index]) * period);
  }
  if (rope.type == Rope::Type::kProportional &&
      index >= static_cast<int>(rope.proportion * dim / 2))
    return 0;
  return 1 / period / factor;
}

uint64_t HashOf(const std::vector<double>& factors) {
  const std::string text = absl::StrJoin(factors, ",", [](std::string* out, double factor) {
    absl::StrAppendFormat(out, "%.9g", factor);
  });
  return XXH3_64bits(text.data(), text.size());
}

std::string DescribeTheta(const Rope& rope) {
  std::string theta = absl::StrFormat("theta=%.9g", rope.theta);
  if (!rope.divisors.empty())
    absl::StrAppendFormat(&theta, " divisors=%016x", HashOf(rope.divisors));
  return rope.partial_dim > 0 ? Cat(theta, " dim=", rope.partial_dim) : theta;
}

}  // namespace

Rope ReadRope(Settings& config, const RopeDialect& dialect) {
  Settings scaling = ChooseSection(config);
  Rope rope{.partial_dim = ReadPartialDim(config, scaling, dialect)};
  rope.theta = ReadTheta(scaling, ReadTheta(config, dialect.theta));
  // Adding rope_scaling to a new-style config makes transformers drop these silently.
  Settings parameters = config.Section("rope_parameters");
  if (ReadTheta(parameters, rope.theta) != rope.theta) {
    parameters.Refuse("rope_theta", Cat("rope_scaling overrides it with ", rope.theta,
                                        "; keep all RoPE settings in rope_parameters"));
  }
  if (parameters.Has(kPartialKey) &&
      ReadPartialDim(config, parameters, dialect) != rope.partial_dim) {
    parameters.Refuse(kPartialKey,
                      "rope_scaling overrides it; keep all RoPE settings in rope_parameters");
  }
  rope.original_context = config.Int(
      kOriginalKey,
      dialect.is_phi3 ? 4096 : scaling.Int(kOriginalKey, dialect.max_position_embeddings));
  ReadScaling(scaling, dialect, rope);
  return rope;
}

LayerRopes ReadLayerRopes(Settings& config, const RopeDialect& dialect) {
  if (dialect.is_gemma4) return ReadGemma4Ropes(config);
  Settings parameters = config.Section("rope_parameters");
  for (const std::string& key : parameters.Keys()) {
    if (key != "full_attention" && key != "sliding_attention") {
      parameters.Refuse(key, "this model type keeps it under full_attention or sliding_attention");
    }
  }
  Settings full = config.Section("rope_scaling");
  if (full.Keys().empty()) {
    full = parameters.Section("full_attention");
  } else if (parameters.Has("full_attention")) {
    config.Refuse("rope_scaling", "rope_parameters has full_attention too; keep only that");
  } else if (!full.Has("rope_type")) {
    full.Refuse("rope_type", "transformers ignores this model type's rope_scaling without it");
  }
  return {.full = ReadLayerRope(config, full, ReadTheta(config, dialect.theta), dialect),
          .sliding = ReadLayerRope(config, parameters.Section("sliding_attention"),
                                   dialect.sliding_theta, dialect)};
}

QueryScaling ReadQueryScaling(Settings& config) {
  Settings scaling = ChooseSection(config);
  for (const std::string_view key : {kBetaKey, kOriginalKey}) {
    if (!scaling.Has(key)) scaling.Refuse(key, "this model type needs it");
  }
  return {.beta = static_cast<float>(scaling.Number(kBetaKey, 0, 0, 100)),
          .period = scaling.Int(kOriginalKey, 1)};
}

int ScaledContext(const Rope& rope, int max_position_embeddings) {
  // A llama3 factor is no ratio of contexts: Llama 3.2 stretches 8,192 to 131,072 with 32.
  if (rope.type != Rope::Type::kLinear && rope.type != Rope::Type::kYarn) {
    return max_position_embeddings;
  }
  return static_cast<int>(std::clamp<double>(rope.original_context * rope.factor,
                                             max_position_embeddings, Settings::kMaxInt));
}

std::vector<float> RopeFrequencies(const Rope& rope, int head_dim, bool is_long) {
  const int dim = RotatedDim(rope, head_dim);
  std::vector<float> frequencies(dim / 2);
  for (int i = 0; i < dim / 2; ++i) frequencies[i] = Frequency(rope, dim, i, is_long);
  for (size_t i = 0; i < rope.divisors.size(); ++i)
    frequencies[i] /= static_cast<float>(rope.divisors[i]);
  return frequencies;
}

std::string Describe(const Rope& rope) {
  const std::string theta = DescribeTheta(rope);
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
    case Rope::Type::kLongRope:
      return absl::StrFormat(
          "longrope %s magnitude=%.9g original_context=%d short=%016x long=%016x", theta,
          rope.magnitude, rope.original_context, HashOf(rope.short_factors),
          HashOf(rope.long_factors));
    case Rope::Type::kProportional:
      return absl::StrFormat("proportional %s proportion=%.9g", scaled, rope.proportion);
    case Rope::Type::kNone:
      return "none";
    case Rope::Type::kDefault:
      break;
  }
  return Cat("default ", theta);
}

// Stored KV opens only under the very same text, so its wording is part of the file format.
std::string DescribeLongRope(const Rope& rope, bool is_long) {
  return absl::StrFormat("longrope %s magnitude=%.9g factors=%016x (for --max-context %s %d)",
                         DescribeTheta(rope), rope.magnitude, HashOf(ChosenFactors(rope, is_long)),
                         is_long ? "above" : "up to", rope.original_context);
}

}  // namespace kvrelay
