// Rotary position embeddings: their settings in config.json, and the frequencies that follow.
#pragma once

#include <string>
#include <vector>

#include "kernels/attention_spec.h"

namespace kvrelay {

class Settings;

// Settings that a type does not use keep their defaults.
struct Rope {
  enum class Type { kDefault, kLinear, kLlama3, kYarn, kLongRope, kProportional, kNone };

  Type type = Type::kDefault;
  double theta = 10000;
  int partial_dim = 0;       // How many leading elements of a head are rotated, or 0 for all.
  double factor = 1;         // The scaled frequencies are divided by this.
  int original_context = 0;  // the context before scaling

  // llama3 and YaRN scale the frequencies that make fewer than `few_turns` over the original
  // context, keep those that make more than `many_turns`, and blend the ones between.
  double few_turns = 0;
  double many_turns = 0;
  bool truncate = true;  // YaRN widens the blend to whole frequency indices
  double magnitude = 1;  // YaRN and LongRoPE multiply the rotated elements by this

  // LongRoPE has a factor for each frequency, in one set for the original context and one for more.
  std::vector<double> short_factors;
  std::vector<double> long_factors;

  // kProportional has the frequencies of a whole head, and sets all but this share of them to 0.
  double proportion = 1;

  // Unless empty, each frequency is finally divided by one of these. That is how GGUF stores the
  // llama3 and proportional types.
  std::vector<double> divisors;
};

// What a family of models adds to the settings.
struct RopeDialect {
  int head_dim = 0;
  int max_position_embeddings = 0;
  double theta = 10000;  // The default of rope_theta.
  // Unless 0, layers with a window have a RoPE of their own, and this is its default theta.
  double sliding_theta = 0;
  double partial_rotary_factor = 0;  // Its default, or 0 if the family rotates only whole heads.
  // Phi-3 has no scaling but LongRoPE, also under two older names, and a default original context.
  bool is_phi3 = false;
  // Whether the type may be mrope, which has three axes for images and is the default for text.
  bool is_multimodal = false;
  // Gemma 4 reads only rope_parameters, and has no types but default and proportional.
  bool is_gemma4 = false;
};

// Reads any spelling from `config`, where refusals are recorded.
Rope ReadRope(Settings& config, const RopeDialect& dialect);

// The same for a family that has one RoPE for layers with a window and one for the others.
struct LayerRopes {
  Rope full;
  Rope sliding;
};
LayerRopes ReadLayerRopes(Settings& config, const RopeDialect& dialect);

// Reads llama_4_scaling_beta, which Ministral 3 keeps among its RoPE settings.
QueryScaling ReadQueryScaling(Settings& config);

// The number of positions that the scaled model is meant for.
int ScaledContext(const Rope& rope, int max_position_embeddings);

// Radians per position, for each pair of elements that is rotated. Each step is rounded to float as
// in transformers, since an error in a frequency grows with the position. `is_long` picks
// LongRoPE's long factors.
std::vector<float> RopeFrequencies(const Rope& rope, int head_dim, bool is_long = false);

// The text for a fingerprint. It is equal for equal settings, however they were spelled.
std::string Describe(const Rope& rope);
// The same for KV that was computed with one of LongRoPE's two sets of factors.
std::string DescribeLongRope(const Rope& rope, bool is_long);

}  // namespace kvrelay
