#include "common/engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kBanned = -std::numeric_limits<float>::infinity();

// One round of SplitMix64.
uint64_t Mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Uniform in [0, 1).
double KeyedUniform(uint64_t seed, uint64_t choice, uint64_t position) {
  return static_cast<double>(Mix(Mix(Mix(seed) + choice) + position) >> 11) * 0x1p-53;
}

}  // namespace

absl::StatusOr<Token> Sampler::Sample(std::span<const float> logits, const SamplingParams& params,
                                      const SamplingPoint& point) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    return Error(absl::StatusCode::kInternal, "the model's logits at position ",
                 point.tokens.size() - 1, " are not finite; its weights may be damaged");
  }
  scores_.assign(logits.begin(), logits.end());
  Adjust(params, point);

  const auto best = std::ranges::max_element(scores_);
  if (params.temperature == 0 || *best == kBanned) return best - scores_.begin();

  Filter(params, *best);
  double rest = TotalWeight() * KeyedUniform(params.seed, point.choice, point.tokens.size());
  for (const Candidate& candidate : candidates_) {
    if ((rest -= candidate.weight) < 0) return candidate.token;
  }
  return candidates_.back().token;
}

void Sampler::Adjust(const SamplingParams& params, const SamplingPoint& point) {
  for (const auto& [token, bias] : params.logit_bias) scores_[token] += bias;

  counts_.resize(scores_.size());
  const auto for_each_distinct = [&](std::span<const Token> tokens, auto penalize) {
    for (const Token token : tokens) ++counts_[token];
    for (const Token token : tokens) {
      if (const int count = std::exchange(counts_[token], 0)) penalize(scores_[token], count);
    }
  };
  if (const float penalty = params.repetition_penalty; penalty != 1) {
    for_each_distinct(point.tokens, [&](float& score, int) {
      score = std::clamp(score > 0 ? score / penalty : score * penalty, -kLargest, kLargest);
    });
  }
  if (params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for_each_distinct(point.tokens.subspan(point.num_prompt_tokens), [&](float& score, int count) {
      score -= params.presence_penalty + params.frequency_penalty * static_cast<float>(count);
    });
  }
  for (const Token token : point.banned) scores_[token] = kBanned;
}

void Sampler::Filter(const SamplingParams& params, float max_score) {
  const auto is_likelier = [](const Candidate& a, const Candidate& b) {
    return a.score != b.score ? a.score > b.score : a.token < b.token;
  };
  const auto drop_below = [&](double weight) {
    std::erase_if(candidates_, [=](const Candidate& c) { return c.weight < weight; });
  };

  candidates_.clear();
  for (Token token = 0; token < std::ssize(scores_); ++token) {
    if (scores_[token] != kBanned) candidates_.push_back({token, scores_[token], 0});
  }
  if (params.top_k > 0 && params.top_k < std::ssize(candidates_)) {
    std::ranges::partial_sort(candidates_, candidates_.begin() + params.top_k, is_likelier);
    candidates_.resize(params.top_k);
  }
  for (Candidate& c : candidates_) c.weight = std::exp((c.score - max_score) / params.temperature);

  if (params.top_p < 1) {
    const double total = TotalWeight();
    // Tokens this unlikely sum to less than the tail, so they need not be sorted.
    drop_below(std::min(1.0, total * (1.0 - params.top_p) / std::ssize(candidates_)));
    std::ranges::sort(candidates_, is_likelier);
    size_t num_kept = 0;
    for (double mass = 0; num_kept < candidates_.size() && mass < total * params.top_p;) {
      mass += candidates_[num_kept++].weight;
    }
    candidates_.resize(num_kept);
  }
  if (params.min_p > 0) drop_below(params.min_p);
}

double Sampler::TotalWeight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

Logprobs ComputeLogprobs(std::span<const float> logits, Token sampled, int num_top) {
  const float max_logit = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - max_logit);
  const double log_sum = max_logit + std::log(sum);
  const auto logprob_of = [&](Token token) {
    return TokenLogprob{token, std::max(static_cast<float>(logits[token] - log_sum), -kLargest)};
  };

  Logprobs result{.sampled = logprob_of(sampled)};
  std::vector<TokenLogprob>& top = result.top;
  for (Token token = 0; num_top > 0 && token < std::ssize(logits); ++token) {
    const auto is_beaten = [&](const TokenLogprob& t) { return logits[token] > logits[t.token]; };
    if (std::ssize(top) == num_top) {
      if (!is_beaten(top.back())) continue;
      top.pop_back();
    }
    top.insert(std::ranges::find_if(top, is_beaten), logprob_of(token));
  }
  return result;
}

}  // namespace kvrelay
