#include "kernels/host_sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace kvrelay {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

// The largest of `values`, or NaN if one of them is not finite. The separate lanes let the compiler
// vectorise the loop.
float FiniteMaximum(std::span<const float> values) {
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> maxima, poison{};
  maxima.fill(kBannedScore);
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

// Copies `scores` to `masked`, which may be the same array, and bans the tokens that the point's
// mask forbids. Returns the largest score that is left. The loops over a word's tokens have a fixed
// length and no branch, so that the compiler vectorises them.
float ApplyMask(std::span<const float> scores, const SamplingPoint& point, float* masked) {
  static constexpr auto kLaneBits = [] {
    std::array<uint32_t, kMaskWordBits> bits{};
    for (int lane = 0; lane < kMaskWordBits; ++lane) bits[lane] = 1U << lane;
    return bits;
  }();
  constexpr auto kBannedBits = std::bit_cast<uint32_t>(kBannedScore);
  std::array<float, kMaskWordBits> maxima, block;
  maxima.fill(kBannedScore);
  size_t first = 0;
  for (; first + kMaskWordBits <= scores.size(); first += kMaskWordBits) {
    const uint32_t word = point.allowed[first / kMaskWordBits];
    if (word == 0) {
      std::fill_n(masked + first, kMaskWordBits, kBannedScore);
      continue;
    }
    for (size_t lane = 0; lane < kMaskWordBits; ++lane) {
      const uint32_t keep = (word & kLaneBits[lane]) != 0 ? ~0U : 0U;
      const auto bits = std::bit_cast<uint32_t>(scores[first + lane]);
      block[lane] = std::bit_cast<float>((bits & keep) | (kBannedBits & ~keep));
    }
    for (size_t lane = 0; lane < kMaskWordBits; ++lane) {
      maxima[lane] = block[lane] > maxima[lane] ? block[lane] : maxima[lane];
    }
    std::ranges::copy(block, masked + first);
  }
  for (auto token = static_cast<int32_t>(first); token < std::ssize(scores); ++token) {
    masked[token] = MaskAllows(point, token) ? scores[token] : kBannedScore;
    maxima[0] = std::max(maxima[0], masked[token]);
  }
  return std::ranges::max(maxima);
}

}  // namespace

void HostSampler::Sample(Rows logits, std::span<const SampleRequest> requests,
                         std::span<SampleResult> results) {
  for (size_t i = 0; i < requests.size(); ++i) {
    const SampleRequest& request = requests[i];
    const std::span<const float> row(logits.row(request.row), logits.num_cols);
    SampleResult& result = results[i] = {Pick(row, *request.params, request.point)};
    if (result.token && request.given) result.token = request.given;
    if (result.token && request.num_logprobs) {
      result.logprobs = ComputeLogprobs(row, *result.token, *request.num_logprobs);
    }
  }
}

std::optional<int32_t> HostSampler::Pick(std::span<const float> logits,
                                         const SamplingParams& params, const SamplingPoint& point) {
  float best = FiniteMaximum(logits);
  if (std::isnan(best)) return std::nullopt;
  std::span<const float> scores = logits;
  if (const auto changes = adjustments_.Of(params, point, std::ssize(logits)); !changes.empty()) {
    scores_.assign(logits.begin(), logits.end());
    for (const Adjustment& each : changes) scores_[each.token] = each.Apply(logits[each.token]);
    scores = scores_;
    if (point.allowed.empty()) best = std::ranges::max(scores);
  }
  if (!point.allowed.empty()) {
    scores_.resize(logits.size());
    best = ApplyMask(scores, point, scores_.data());
    if (best == kBannedScore) return std::nullopt;
    scores = scores_;
  }
  if (params.temperature == 0 || best == kBannedScore) {
    return std::find(scores.begin(), scores.end(), best) - scores.begin();
  }

  Filter(scores, best, params);
  double rest = WeightOf(candidates_) * KeyedUniform(params, point);
  for (const Candidate& candidate : candidates_) {
    if ((rest -= candidate.weight) < 0) return candidate.token;
  }
  return candidates_.back().token;
}

void HostSampler::Filter(std::span<const float> scores, float max_score,
                         const SamplingParams& params) {
  candidates_.clear();
  ranked_.reserve(scores.size());
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] != kBannedScore) candidates_.push_back({token, scores[token], 0});
  }
  if (params.top_k > 0 && params.top_k < std::ssize(candidates_)) KeepTopK(params.top_k);
  for (Candidate& c : candidates_) c.weight = std::exp((c.score - max_score) / params.temperature);
  if (params.top_p < 1) KeepTopP(params.top_p);
  if (params.min_p > 0) {
    std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < params.min_p; });
  }
}

void HostSampler::KeepTopK(int top_k) {
  ranked_ = candidates_;
  std::ranges::nth_element(ranked_, ranked_.begin() + (top_k - 1), IsLikelier);
  KeepDownTo(ranked_[top_k - 1]);
}

void HostSampler::KeepTopP(double top_p) {
  const double total = WeightOf(candidates_);
  // Tokens below this weight sum to less than the tail that top_p cuts off, so they can be dropped
  // at once. They are most of the vocabulary.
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

void HostSampler::KeepDownTo(const Candidate& last) {
  std::erase_if(candidates_, [&](const Candidate& c) { return IsLikelier(last, c); });
}

bool HostSampler::IsLikelier(const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.token < b.token;
}

double HostSampler::WeightOf(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

Logprobs ComputeLogprobs(std::span<const float> logits, int32_t sampled, int num_top) {
  const float max_logit = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - max_logit);
  const double log_sum = max_logit + std::log(sum);
  const auto logprob_of = [&](int32_t token) {
    return TokenLogprob{token, std::max(static_cast<float>(logits[token] - log_sum), -kLargest)};
  };

  Logprobs result{.sampled = logprob_of(sampled)};
  std::vector<TokenLogprob>& top = result.top;
  for (int32_t token = 0; num_top > 0 && token < std::ssize(logits); ++token) {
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
