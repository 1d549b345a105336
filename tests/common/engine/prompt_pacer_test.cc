#include "common/engine/prompt_pacer.h"

#include <gtest/gtest.h>

namespace kvrelay::test {
namespace {

// Runs steps that take 10 ms, and 0.1 ms more for each prompt token. Returns the last one's tokens.
double SettledTokens(PromptPacer& pacer) {
  double last = 0;
  for (int i = 0; i < 200; ++i) {
    const double num_tokens = pacer.TokensFor(/*num_streams=*/4).value();
    pacer.Observe(4, num_tokens, FromSeconds(0.01 + 1e-4 * num_tokens));
    if (num_tokens > 0) last = num_tokens;
  }
  return last;
}

TEST(PromptPacerTest, PromptsGetTheTimeThatTheTargetLeaves) {
  PromptPacer relative({.is_relative = true}), fixed({.fixed = std::chrono::milliseconds(30)});
  EXPECT_NEAR(SettledTokens(relative), 100 * (PromptPacer::kRelativeGap - 1), 0.5);
  EXPECT_NEAR(SettledTokens(fixed), 200, 0.5);
  EXPECT_NEAR(fixed.seconds_per_token(), 0.03 / 200, 1e-5);
}

TEST(PromptPacerTest, PromptsAdvanceEvenIfTheTargetLeavesNoTime) {
  PromptPacer pacer({.fixed = std::chrono::milliseconds(1)});
  EXPECT_EQ(SettledTokens(pacer), PromptPacer::kMinTokens);
}

TEST(PromptPacerTest, WithoutStreamsOrATargetThereIsNoLimit) {
  EXPECT_EQ(PromptPacer({.is_relative = true}).TokensFor(0), std::nullopt);
  EXPECT_EQ(PromptPacer({}).TokensFor(4), std::nullopt);
}

}  // namespace
}  // namespace kvrelay::test
