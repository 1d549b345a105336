#include "decode_service/routing/prefill_estimate.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

constexpr size_t kNumCachedBlocks = 1 << 14;
// Both come only with hand-offs, so they must expire, or a worker that was once busy or slow would
// never be asked again.
constexpr std::chrono::seconds kReportLife(10);
constexpr std::chrono::seconds kWireMeasurementLife(60);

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

double PrefillEstimate::TokensOfOthers(TimePoint now) const {
  if (seconds_per_token_ == 0 || now - reported_at_ >= kReportLife) return 0;
  return std::max(0.0, num_of_others_ - ToSeconds(now - reported_at_) / seconds_per_token_);
}

std::optional<double> PrefillEstimate::WireSecondsPerToken(TimePoint now) const {
  return now - wire_measured_at_ < kWireMeasurementLife ? wire_seconds_per_token_ : std::nullopt;
}

void PrefillEstimate::NoteCached(const PrefixHashes& prompt) {
  cached_.resize(kNumCachedBlocks);
  for (const uint64_t block : prompt.blocks()) cached_[block % kNumCachedBlocks] = block;
}

void PrefillEstimate::NoteLoad(double num_tokens_of_others, double seconds_per_token,
                               TimePoint now) {
  num_of_others_ = num_tokens_of_others;
  seconds_per_token_ = seconds_per_token;
  reported_at_ = now;
}

void PrefillEstimate::NoteTransfer(int num_tokens, Duration elapsed, Duration compute,
                                   TimePoint now) {
  // A short hand-off's time is mostly round trips, which must not count as time per token.
  constexpr int kMinTimedTokens = 256;
  const double latest = ToSeconds(elapsed) / std::max(num_tokens, kMinTimedTokens);
  const std::optional<double> known = WireSecondsPerToken(now);
  // If computing hid the transfer, the link is at least this fast, and nothing more is known.
  const bool is_hidden = elapsed < compute * 3 / 2;
  if (is_hidden && (!known || latest > *known)) return;
  // The estimate falls at once and rises slowly: a fast transfer proves what the network can do,
  // and a slow one is mostly a passing delay.
  wire_seconds_per_token_ = known && latest > *known ? std::lerp(*known, latest, 0.25) : latest;
  wire_measured_at_ = now;
}

}  // namespace kvrelay
