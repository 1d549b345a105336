// Samples tokens from logits. inference.proto describes each parameter.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/tensor.h"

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

// The state of a choice at the moment when its next token is sampled.
struct SamplingPoint {
  int choice = 0;
  std::span<const int32_t> tokens;  // The prompt and output so far. Negative ids are skipped.
  int num_prompt_tokens = 0;
  std::span<const int32_t> banned;
  // The counts of the first `num_counted` tokens, so that penalties need not read those again.
  std::span<const TokenCount> counts = {};
  int num_counted = 0;
  // Unless this is empty, token t may be sampled only if bit t % 32 of allowed[t / 32] is set. It
  // is in host memory, and applies before every filter.
  std::span<const uint32_t> allowed = {};
};

struct SampleRequest {
  int row = 0;  // The row of the logits to sample from.
  const SamplingParams* params = nullptr;
  SamplingPoint point;
  std::optional<int> num_logprobs;  // How many of the likeliest tokens to report as well.
  std::optional<int32_t> given;     // Forces the token, when only its logprobs are wanted.
};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Computed from the raw logits, before any penalty or filter.
struct Logprobs {
  TokenLogprob sampled;
  std::vector<TokenLogprob> top;
};

struct SampleResult {
  std::optional<int32_t> token;  // Absent if a logit is not finite, or no token is allowed.
  std::optional<Logprobs> logprobs;
};

// A result depends only on its own request, because randomness is keyed by (seed, choice,
// position). Not thread-safe.
class Sampler {
 public:
  static constexpr size_t kMaxStarted = 4096;

  virtual ~Sampler() = default;

  // `logits` are in device memory, and `results` has an element for each request.
  virtual void Sample(Rows logits, std::span<const SampleRequest> requests,
                      std::span<SampleResult> results) = 0;

  // Sample() in two halves, for up to kMaxStarted requests, none of which gives its token. Start()
  // does not wait for the device. It returns the tokens in device memory, with 0 for an absent one,
  // for the ops that are issued before the next samples. Finish() fills the results, and does not
  // wait for those ops. The defaults suit logits in host memory.
  virtual const int32_t* Start(Rows logits, std::span<const SampleRequest> requests,
                               std::span<SampleResult> results) {
    Sample(logits, requests, results);
    host_tokens_.clear();
    for (const SampleResult& result : results) host_tokens_.push_back(result.token.value_or(0));
    return host_tokens_.data();
  }
  virtual void Finish() {}

 private:
  std::vector<int32_t> host_tokens_;
};

}  // namespace kvrelay
