// The parts of sampling that every back end computes on the host.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/sampler.h"

namespace kvrelay {

inline constexpr float kBannedScore = -std::numeric_limits<float>::infinity();

// The tokens in one word of a mask, and the words of a mask. Bits past the vocabulary are ignored.
inline constexpr int kMaskWordBits = 32;
constexpr int NumMaskWords(int vocab_size) {
  return (vocab_size + kMaskWordBits - 1) / kMaskWordBits;
}

// Whether the point has no mask, or one that allows `token`.
inline bool MaskAllows(const SamplingPoint& point, int32_t token) {
  return point.allowed.empty() ||
         (point.allowed[token / kMaskWordBits] >> token % kMaskWordBits & 1) != 0;
}

// Whether the point has a mask that allows no token, or only banned ones. A sampler then gives no
// token, as it does for logits that are not finite. This is slow, and is for telling the two apart.
bool IsDeadEnd(const SamplingPoint& point, int vocab_size);

// The random number for one token, uniform in [0, 1).
double KeyedUniform(const SamplingParams& params, const SamplingPoint& point);

// What the bias, the penalties and the bans do to one token's logit.
struct Adjustment {
  int32_t token = 0;
  float bias = 0;
  float repetition_penalty = 1;
  float deduction = 0;  // Infinite for a banned token.

  constexpr float Apply(float logit) const {
    constexpr float kLargest = std::numeric_limits<float>::max();
    const float score = logit + bias;
    const float penalized = score > 0 ? score / repetition_penalty : score * repetition_penalty;
    return std::clamp(penalized, -kLargest, +kLargest) - deduction;
  }
};

class Adjustments {
 public:
  // Returns an entry for each token that needs adjusting. Valid until the next call.
  std::span<const Adjustment> Of(const SamplingParams& params, const SamplingPoint& point,
                                 int vocab_size);

 private:
  Adjustment& For(int32_t token);

  std::vector<Adjustment> list_;
  std::vector<int> places_;  // For each token, its index in `list_` plus one, or 0.
};

}  // namespace kvrelay
