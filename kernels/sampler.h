// Turning logits into tokens. inference.proto describes each parameter.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/views.h"

namespace kvrelay {

inline constexpr int kMaxLogprobs = 20;

struct SamplingParams {
  float temperature = 1;
  float top_p = 1;
  int top_k = 0;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> logit_bias;
  uint64_t seed = 0;
};

// A token that has occurred in a choice's prompt or output, and how often in its output.
struct TokenCount {
  int32_t token;
  int num_in_output;
};

// The place in a choice for which a token is drawn.
struct SamplingPoint {
  int choice = 0;
  std::span<const int32_t> tokens;  // prompt and output so far; negative ones are passed over
  int num_prompt_tokens = 0;
  std::span<const int32_t> banned;
  // The distinct ones among the first `num_counted` tokens, which penalties then need not read.
  std::span<const TokenCount> counts = {};
  int num_counted = 0;
};

struct SampleRequest {
  int row = 0;  // of the logits
  const SamplingParams* params = nullptr;
  SamplingPoint point;
  std::optional<int> num_logprobs;  // likeliest tokens to report, beside the one drawn
  std::optional<int32_t> given;     // the result, if only its logprobs are wanted
};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Under the logits as they are, before any penalty or filter.
struct Logprobs {
  TokenLogprob sampled;
  std::vector<TokenLogprob> top;
};

struct SampleResult {
  std::optional<int32_t> token;  // none if a logit is not finite
  std::optional<Logprobs> logprobs;
};

// A draw depends on its own arguments alone, as randomness is keyed by (seed, choice, position).
// Not thread-safe.
class Sampler {
 public:
  virtual ~Sampler() = default;

  // `logits` are in device memory, and `results` has an element for each draw.
  virtual void Sample(Rows logits, std::span<const SampleRequest> draws,
                      std::span<SampleResult> results) = 0;
};

}  // namespace kvrelay
