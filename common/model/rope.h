// Rotary position embeddings: their settings in config.json, and the frequencies that follow.
#pragma once

#include <string>
#include <vector>

namespace kvrelay {

class Settings;

// Settings that a type does not use keep their defaults.
struct Rope {
  enum class Type { kDefault, kLinear, kLlama3, kYarn };

  Type type = Type::kDefault;
  double theta = 10000;
  double factor = 1;         // how much slower the scaled frequencies turn
  int original_context = 0;  // the context before scaling

  // llama3 and YaRN scale the frequencies that make fewer than `few_turns` over the original
  // context, keep those that make more than `many_turns`, and blend the ones between.
  double few_turns = 0;
  double many_turns = 0;
  bool truncate = true;  // YaRN widens the blend to whole frequency indices
  double magnitude = 1;  // YaRN multiplies queries and keys by this
};

// Reads any spelling from `config`, where refusals are recorded.
Rope ReadRope(Settings& config, int max_position_embeddings);

// The number of positions that the scaled model is meant for.
int ScaledContext(const Rope& rope, int max_position_embeddings);

// [head_dim / 2] radians per position. Each step is rounded to float as in transformers, since an
// error in a frequency grows with the position.
std::vector<float> RopeFrequencies(const Rope& rope, int head_dim);

// Equal for equal settings, however they were spelled.
std::string Describe(const Rope& rope);

}  // namespace kvrelay
