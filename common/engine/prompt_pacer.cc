#include "common/engine/prompt_pacer.h"

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

// How far one step moves an estimate. The first few prompt tokens of a step are nearly free and
// later ones are not, so a full correction would overshoot.
constexpr double kDamping = 0.25;

}  // namespace

std::optional<double> PromptPacer::TokensFor(int num_streams) const {
  if (gap_.is_off() || num_streams == 0) return std::nullopt;
  const bool must_measure =
      num_steps_since_quiet_ >= kStepsPerMeasurement ||
      // At least every other step has prompts, however fast the streams come and go.
      (num_steps_since_quiet_ > 0 && !IsLikeMeasured(num_streams));
  return must_measure ? 0 : num_tokens_;
}

void PromptPacer::Observe(int num_streams, double num_prompt_tokens, Duration elapsed) {
  if (gap_.is_off() || num_streams == 0) return;
  const double seconds = ToSeconds(elapsed);
  if (num_prompt_tokens == 0) {
    // A slow step is mostly a passing delay, so the estimate rises slowly and falls at once.
    const bool rises_slowly = IsLikeMeasured(num_streams) && seconds > quiet_seconds_;
    quiet_seconds_ = rises_slowly ? std::lerp(quiet_seconds_, seconds, kDamping) : seconds;
    num_quiet_streams_ = num_streams;
    num_steps_since_quiet_ = 0;
    return;
  }
  ++num_steps_since_quiet_;
  const double spare = target_seconds() - quiet_seconds_, spent = seconds - quiet_seconds_;
  // A step that had room for many more tokens does not show what they would have cost.
  if (spent <= spare && num_prompt_tokens < num_tokens_ / 2) return;
  double fitting = 0;
  if (spare > 0) fitting = num_prompt_tokens * spare / std::max(spent, spare / 2);
  num_tokens_ = std::max(kMinTokens, std::lerp(num_tokens_, fitting, kDamping));
}

double PromptPacer::seconds_per_token() const {
  if (quiet_seconds_ == 0) return 0;
  return (std::max(target_seconds(), quiet_seconds_) + quiet_seconds_ / kStepsPerMeasurement) /
         num_tokens_;
}

bool PromptPacer::IsLikeMeasured(int num_streams) const {
  return num_quiet_streams_ > 0 &&
         std::abs(num_streams - num_quiet_streams_) <= std::max(2, num_quiet_streams_ / 4);
}

double PromptPacer::target_seconds() const {
  return gap_.is_relative ? kRelativeGap * quiet_seconds_ : ToSeconds(gap_.fixed);
}

}  // namespace kvrelay
