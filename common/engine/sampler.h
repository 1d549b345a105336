#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "common/engine/request.h"

namespace kvrelay {

// The place in a choice for which a token is drawn.
struct SamplingPoint {
  int choice = 0;
  std::span<const Token> tokens;  // prompt and output so far
  int num_prompt_tokens = 0;
  std::span<const Token> banned;
};

// Turns logits into a token, in time linear in the vocabulary. The result depends on the arguments
// alone, as randomness is keyed by (seed, choice, position); the members are scratch space. Not
// thread-safe.
class Sampler {
 public:
  // Fails if a logit is not finite.
  absl::StatusOr<Token> Sample(std::span<const float> logits, const SamplingParams& params,
                               const SamplingPoint& point);

 private:
  struct Candidate {
    Token token;
    float score;
    double weight;  // its probability, over that of the likeliest token
  };

  void Adjust(const SamplingParams& params, const SamplingPoint& point);
  void Filter(std::span<const float> scores, float max_score, const SamplingParams& params);
  void KeepTopK(int top_k);
  void KeepTopP(double top_p);
  void KeepDownTo(const Candidate& last);
  static bool IsLikelier(const Candidate& a, const Candidate& b);
  static double WeightOf(std::span<const Candidate> candidates);

  std::vector<float> scores_;
  std::vector<int> counts_;            // all zero between calls
  std::vector<Candidate> candidates_;  // always in the order of their tokens
  std::vector<Candidate> ranked_;
};

// The log-probabilities under `logits` of `sampled` and of the `num_top` likeliest tokens.
Logprobs ComputeLogprobs(std::span<const float> logits, Token sampled, int num_top);

}  // namespace kvrelay
