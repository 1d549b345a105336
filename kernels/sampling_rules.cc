#include "kernels/sampling_rules.h"

#include "kernels/mix.h"

namespace kvrelay {

bool IsDeadEnd(const SamplingPoint& point, int vocab_size) {
  if (point.allowed.empty()) return false;
  for (int32_t token = 0; token < vocab_size; ++token) {
    if (MaskAllows(point, token) && std::ranges::count(point.banned, token) == 0) return false;
  }
  return true;
}

double KeyedUniform(const SamplingParams& params, const SamplingPoint& point) {
  const uint64_t bits = Mix(Mix(Mix(params.seed) + point.choice) + point.tokens.size());
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

std::span<const Adjustment> Adjustments::Of(const SamplingParams& params,
                                            const SamplingPoint& point, int vocab_size) {
  for (const Adjustment& old : list_) places_[old.token] = 0;
  list_.clear();
  list_.reserve(vocab_size);
  places_.resize(vocab_size);

  if (params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for (const auto [token, count] : point.counts) {
      if (count > 0) For(token).deduction = static_cast<float>(count);
    }
    const int first_uncounted = std::max(point.num_prompt_tokens, point.num_counted);
    for (const int32_t token : point.tokens.subspan(first_uncounted)) {
      if (token >= 0) ++For(token).deduction;  // A count until the loop below.
    }
    for (Adjustment& each : list_) {
      each.deduction = params.presence_penalty + params.frequency_penalty * each.deduction;
    }
  }
  if (params.repetition_penalty != 1) {
    for (const TokenCount& count : point.counts) {
      For(count.token).repetition_penalty = params.repetition_penalty;
    }
    for (const int32_t token : point.tokens.subspan(point.num_counted)) {
      if (token >= 0) For(token).repetition_penalty = params.repetition_penalty;
    }
  }
  for (const auto& [token, bias] : params.logit_bias) For(token).bias += bias;
  for (const int32_t token : point.banned) For(token).deduction = -kBannedScore;
  return list_;
}

Adjustment& Adjustments::For(int32_t token) {
  if (places_[token] == 0) {
    list_.push_back({token});
    places_[token] = static_cast<int>(list_.size());
  }
  return list_[places_[token] - 1];
}

}  // namespace kvrelay
