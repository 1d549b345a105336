#include "decode_service/routing/prefill_estimate.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

constexpr size_t kNumCachedBlocks = 1 << 14;
// Reports come only with hand-offs, so they must expire, or a worker that was once busy would never
// be asked again.
constexpr std::chrono::seconds kReportLife(10);

uint64_t Hash(std::span<const Token> tokens, uint64_t seed) {
  return XXH3_64bits_withSeed(tokens.data(), tokens.size_bytes(), seed);
}

}  // namespace

PrefixHashes::PrefixHashes(std::span<const Token> tokens, Tenant tenant)
    : first_block_(Hash(tokens.first(std::min<size_t>(tokens.size(), kBlockTokens)), tenant)) {
  for (; tokens.size() >= kBlockTokens; tokens = tokens.subspan(kBlockTokens)) {
    blocks_.push_back(Hash(tokens.first(kBlockTokens), blocks_.empty() ? tenant : blocks_.back()));
  }
}

uint64_t PrefixHashes::AffinityTo(std::string_view worker) const {
  return XXH3_64bits_withSeed(worker.data(), worker.size(), first_block_);
}

int PrefillEstimate::CountCached(const PrefixHashes& prompt) const {
  const auto is_cached = [this](uint64_t block) {
    return !cached_.empty() && cached_[block % kNumCachedBlocks] == block;
  };
  // The search starts at the end, since another hash may have overwritten one in the middle.
  const std::span<const uint64_t> blocks = prompt.blocks();
  return PrefixHashes::kBlockTokens *
         (blocks.rend() - std::find_if(blocks.rbegin(), blocks.rend(), is_cached));
}

double PrefillEstimate::TokensToCompute(const PrefixHashes& prompt, int num_tokens,
                                        TimePoint now) const {
  double num_of_others = 0;
  if (reported_at_ && now - *reported_at_ < kReportLife && seconds_per_token_ > 0) {
    num_of_others = std::max(0.0, static_cast<double>(num_of_others_) -
                                      ToSeconds(now - *reported_at_) / seconds_per_token_);
  }
  return num_of_others + static_cast<double>(num_in_flight_ + num_tokens - CountCached(prompt));
}

std::optional<double> PrefillEstimate::SecondsToFetch(const PrefixHashes& prompt, int num_tokens,
                                                      int num_wanted, TimePoint now) const {
  // An old report of the speed still serves while our own hand-offs are queued there.
  if (!reported_at_ || (now - *reported_at_ >= kReportLife && num_in_flight_ == 0))
    return std::nullopt;
  return TokensToCompute(prompt, num_tokens, now) * seconds_per_token_ +
         num_wanted * transfer_seconds_per_token_;
}

int PrefillEstimate::NoteStart(const PrefixHashes& prompt, int num_tokens) {
  const int num_uncached = num_tokens - CountCached(prompt);
  num_in_flight_ += num_uncached;
  cached_.resize(kNumCachedBlocks);
  for (const uint64_t block : prompt.blocks()) cached_[block % kNumCachedBlocks] = block;
  return num_uncached;
}

void PrefillEstimate::NoteLoad(int64_t num_queued, double seconds_per_token,
                               double transfer_seconds_per_token, TimePoint now) {
  num_of_others_ = std::max<int64_t>(0, num_queued - num_in_flight_);
  seconds_per_token_ = seconds_per_token;
  // The estimate falls at once and rises slowly: a fast transfer proves what the network can do,
  // and a slow one is mostly a passing delay.
  const double weight = transfer_seconds_per_token < transfer_seconds_per_token_ ? 1 : 0.25;
  transfer_seconds_per_token_ =
      std::lerp(transfer_seconds_per_token_, transfer_seconds_per_token, weight);
  reported_at_ = now;
}

}  // namespace kvrelay
