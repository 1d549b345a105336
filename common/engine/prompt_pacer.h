#pragma once

#include <optional>

#include "common/base/clock.h"
#include "common/engine/limits.h"

namespace kvrelay {

// Protects running streams from prompts. A stream gets one token in each step, so every prompt
// token in that step lengthens its gap. The pacer learns from the steps' times how many prompt
// tokens keep a step within its target.
//
// Prompt tokens are weighted: one that runs only half of the layers counts as half a token.
// Not thread-safe.
class PromptPacer {
 public:
  // With TokenGap::is_relative, the target is this many times a step without prompts.
  static constexpr double kRelativeGap = 1.35;
  // Prompts get this many tokens even if the target leaves no time, so that they always end.
  static constexpr double kMinTokens = 2;
  // The time of a step without prompts changes as the streams grow, so it is measured again after
  // this many steps with prompts.
  static constexpr int kStepsPerMeasurement = 16;

  explicit PromptPacer(TokenGap gap) : gap_(gap) {}

  // The most prompt tokens for a step with `num_streams`, or nullopt for no limit.
  std::optional<double> TokensFor(int num_streams) const;

  // Takes the time of a step.
  void Observe(int num_streams, double num_prompt_tokens, Duration elapsed);

  // The time that passes for each prompt token while streams are running. It is 0 if prompts are
  // not paced, or nothing has been measured yet.
  double seconds_per_token() const;

 private:
  bool IsLikeMeasured(int num_streams) const;
  double target_seconds() const;

  const TokenGap gap_;
  double num_tokens_ = 4 * kMinTokens;
  // The latest steps without prompts: their time and streams, and the steps since.
  double quiet_seconds_ = 0;
  int num_quiet_streams_ = 0;
  int num_steps_since_quiet_ = kStepsPerMeasurement;
};

}  // namespace kvrelay
