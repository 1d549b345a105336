#include "decode_service/routing/prefill_estimate.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

constexpr size_t kNumHeldBlocks = 1 << 14;
// An older report is no reason to avoid a worker, or it would never get to make another.
constexpr std::chrono::seconds kReportLife(10);

uint64_t Hash(std::span<const Token> tokens, uint64_t seed) {
  return XXH3_64bits_withSeed(tokens.data(), tokens.size_bytes(), seed);
}

}  // namespace

PrefixHashes::PrefixHashes(std::span<const Token> tokens, Tenant tenant)
    : start_(Hash(tokens.first(std::min<size_t>(tokens.size(), kBlockTokens)), tenant)) {
  for (; tokens.size() >= kBlockTokens; tokens = tokens.subspan(kBlockTokens)) {
    blocks_.push_back(Hash(tokens.first(kBlockTokens), blocks_.empty() ? tenant : blocks_.back()));
  }
}

uint64_t PrefixHashes::AffinityTo(std::string_view worker) const {
  return XXH3_64bits_withSeed(worker.data(), worker.size(), start_);
}

int PrefillEstimate::CountHeld(const PrefixHashes& prompt) const {
  const auto is_held = [this](uint64_t block) {
    return !held_.empty() && held_[block % kNumHeldBlocks] == block;
  };
  // From the end, since another block may have taken the place of one in the middle.
  const std::span<const uint64_t> blocks = prompt.blocks();
  return PrefixHashes::kBlockTokens *
         (blocks.rend() - std::find_if(blocks.rbegin(), blocks.rend(), is_held));
}

double PrefillEstimate::Work(const PrefixHashes& prompt, int num_tokens, TimePoint now) const {
  double num_of_others = 0;
  if (reported_at_ && now - *reported_at_ < kReportLife && seconds_per_token_ > 0) {
    num_of_others = std::max(0.0, static_cast<double>(num_of_others_) -
                                      ToSeconds(now - *reported_at_) / seconds_per_token_);
  }
  return num_of_others + static_cast<double>(num_in_flight_ + num_tokens - CountHeld(prompt));
}

std::optional<double> PrefillEstimate::Seconds(const PrefixHashes& prompt, int num_tokens,
                                               int num_wanted, TimePoint now) const {
  // A queue of our own making needs no fresh report.
  if (!reported_at_ || (now - *reported_at_ >= kReportLife && num_in_flight_ == 0))
    return std::nullopt;
  return Work(prompt, num_tokens, now) * seconds_per_token_ +
         num_wanted * transfer_seconds_per_token_;
}

int PrefillEstimate::NoteStart(const PrefixHashes& prompt, int num_tokens) {
  const int num_lacking = num_tokens - CountHeld(prompt);
  num_in_flight_ += num_lacking;
  held_.resize(kNumHeldBlocks);
  for (const uint64_t block : prompt.blocks()) held_[block % kNumHeldBlocks] = block;
  return num_lacking;
}

void PrefillEstimate::NoteLoad(int64_t num_queued, double seconds_per_token,
                               double transfer_seconds_per_token, TimePoint now) {
  num_of_others_ = std::max<int64_t>(0, num_queued - num_in_flight_);
  seconds_per_token_ = seconds_per_token;
  // A slow transfer is mostly a passing delay, and a fast one proof of what the link can do.
  const double weight = transfer_seconds_per_token < transfer_seconds_per_token_ ? 1 : 0.25;
  transfer_seconds_per_token_ =
      std::lerp(transfer_seconds_per_token_, transfer_seconds_per_token, weight);
  reported_at_ = now;
}

}  // namespace kvrelay
