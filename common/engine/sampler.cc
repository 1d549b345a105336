#include "common/engine/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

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

// The largest of `values`, or NaN if one of them is not finite. Lanes let the compiler vectorise
// it.
float FiniteMaximum(std::span<const float> values) {
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> maxima, poison{};
  maxima.fill(kBanned);
  const auto add = [&](size_t lane, float value) {
    maxima[lane] = value > maxima[lane] ? value : maxima[lane];
    poison[lane] += value * 0;
  };
  for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
    for (size_t lane = 0; lane < kLanes; ++lane) add(lane, values[lane]);
  }
  for (const float value : values) add(0, value);
  return std::ranges::max(maxima) + std::accumulate(poison.begin(), poison.end(), 0.0f);
}

bool Adjusts(const SamplingParams& params, const SamplingPoint& point) {
  return !params.logit_bias.empty() || !point.banned.empty() || params.repetition_penalty != 1 ||
         params.presence_penalty != 0 || params.frequency_penalty != 0;
}

}  // namespace

absl::StatusOr<Token> Sampler::Sample(std::span<const float> logits, const SamplingParams& params,
                                      const SamplingPoint& point) {
  float best = FiniteMaximum(logits);
  if (std::isnan(best)) {
    return Error(absl::StatusCode::kInternal, "the model's logits at position ",
                 point.tokens.size() - 1, " are not finite; its weights may be damaged");
  }
  std::span<const float> scores = logits;
  if (Adjusts(params, point)) {
    scores_.assign(logits.begin(), logits.end());
    Adjust(params, point);
    scores = scores_;
    best = std::ranges::max(scores);
  }
  if (params.temperature == 0 || best == kBanned) {
    return std::find(scores.begin(), scores.end(), best) - scores.begin();
  }

  Filter(scores, best, params);
  double rest =
      WeightOf(candidates_) * KeyedUniform(params.seed, point.choice, point.tokens.size());
  for (const Candidate& candidate : candidates_) {
    if ((rest -= candidate.weight) < 0) return candidate.token;
  }
  return candidates_.back().token;
}

void Sampler::Adjust(const SamplingParams& params, const SamplingPoint& point) {
  for (const auto& [token, bias] : params.logit_bias) scores_[token] += bias;

  counts_.resize(scores_.size());
  const auto for_each_distinct = [&](std::span<const Token> tokens, auto penalize) {
    for (const Token token : tokens) {
      if (token != kNoToken) ++counts_[token];
    }
    for (const Token token : tokens) {
      if (token == kNoToken) continue;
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

void Sampler::Filter(std::span<const float> scores, float max_score, const SamplingParams& params) {
  candidates_.clear();
  ranked_.reserve(scores.size());
  for (Token token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] != kBanned) candidates_.push_back({token, scores[token], 0});
  }
  if (params.top_k > 0 && params.top_k < std::ssize(candidates_)) KeepTopK(params.top_k);
  for (Candidate& c : candidates_) c.weight = std::exp((c.score - max_score) / params.temperature);
  if (params.top_p < 1) KeepTopP(params.top_p);
  if (params.min_p > 0) {
    std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < params.min_p; });
  }
}

void Sampler::KeepTopK(int top_k) {
  ranked_ = candidates_;
  std::ranges::nth_element(ranked_, ranked_.begin() + (top_k - 1), IsLikelier);
  KeepDownTo(ranked_[top_k - 1]);
}

void Sampler::KeepTopP(double top_p) {
  const double total = WeightOf(candidates_);
  // Tokens this unlikely sum to less than the tail, and are most of the vocabulary.
  const double negligible = std::min(1.0, total * (1 - top_p) / std::ssize(candidates_));
  std::erase_if(candidates_, [=](const Candidate& c) { return c.weight < negligible; });

  // Halves the range in which the running total reaches top_p, until one token is left.
  ranked_ = candidates_;
  std::span<Candidate> range = ranked_;
  for (double wanted = total * top_p; range.size() > 1;) {
    const size_t half = range.size() / 2;
    std::ranges::nth_element(range, range.begin() + half, IsLikelier);
    if (const double weight = WeightOf(range.first(half)); weight >= wanted) {
      range = range.first(half);
    } else {
      wanted -= weight;
      range = range.subspan(half);
    }
  }
  KeepDownTo(range.front());
}

void Sampler::KeepDownTo(const Candidate& last) {
  std::erase_if(candidates_, [&](const Candidate& c) { return IsLikelier(last, c); });
}

bool Sampler::IsLikelier(const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.token < b.token;
}

double Sampler::WeightOf(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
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
