#pragma once

#include "kernels/sampling_rules.h"

namespace kvrelay {

// The sampler for logits in host memory. A request takes time linear in the vocabulary.
class HostSampler final : public Sampler {
 public:
  void Sample(Rows logits, std::span<const SampleRequest> requests,
              std::span<SampleResult> results) override;

  // Samples one token. Returns nullopt if a logit is not finite, or if IsDeadEnd(point).
  std::optional<int32_t> Pick(std::span<const float> logits, const SamplingParams& params,
                              const SamplingPoint& point);

 private:
  struct Candidate {
    int32_t token;
    float score;
    double weight;  // Its probability, divided by the likeliest token's.
  };

  void Filter(std::span<const float> scores, float max_score, const SamplingParams& params);
  void KeepTopK(int top_k);
  void KeepTopP(double top_p);
  void KeepDownTo(const Candidate& last);
  static bool IsLikelier(const Candidate& a, const Candidate& b);
  static double WeightOf(std::span<const Candidate> candidates);

  Adjustments adjustments_;
  std::vector<float> scores_;
  std::vector<Candidate> candidates_;  // Always in the order of their tokens.
  std::vector<Candidate> ranked_;
};

// The log-probabilities under `logits` of `sampled` and of the `num_top` likeliest tokens.
Logprobs ComputeLogprobs(std::span<const float> logits, int32_t sampled, int num_top);

}  // namespace kvrelay
