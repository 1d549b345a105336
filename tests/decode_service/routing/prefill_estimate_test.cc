#include "decode_service/routing/prefill_estimate.h"

#include <gtest/gtest.h>

#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

TEST(PrefillEstimateTest, APrefixIsCachedInWholeBlocksForItsTenantUntilARestart) {
  std::vector<Token> tokens = SomeTokens(200);
  PrefillEstimate estimate;
  estimate.NoteCached({tokens, 1});
  EXPECT_EQ(estimate.CountCached({tokens, 1}), 192);
  EXPECT_EQ(estimate.CountCached({tokens, 2}), 0);
  tokens[100] ^= 1;
  EXPECT_EQ(estimate.CountCached({tokens, 1}), 96);
  estimate.ForgetPrefixes();
  EXPECT_EQ(estimate.CountCached({tokens, 1}), 0);
}

TEST(PrefillEstimateTest, OtherWorkersTokensCountUntilTheyMustHaveBeenComputed) {
  const TimePoint now = Clock::now();
  PrefillEstimate estimate;
  estimate.NoteLoad(/*num_tokens_of_others=*/1000, /*seconds_per_token=*/0.001, now);
  EXPECT_DOUBLE_EQ(estimate.TokensOfOthers(now + milliseconds(250)), 750);
  EXPECT_DOUBLE_EQ(estimate.TokensOfOthers(now + seconds(2)), 0);
}

TEST(PrefillEstimateTest, ALinkIsMeasuredOnlyByTransfersThatComputingDidNotHide) {
  const TimePoint now = Clock::now();
  PrefillEstimate estimate;
  estimate.NoteTransfer(1000, seconds(5), /*compute=*/seconds(5), now);
  EXPECT_EQ(estimate.WireSecondsPerToken(now), std::nullopt);
  estimate.NoteTransfer(1000, seconds(4), /*compute=*/seconds(1), now);
  EXPECT_EQ(estimate.WireSecondsPerToken(now), 0.004);
  // A hidden transfer still proves a link to be quicker than was thought.
  estimate.NoteTransfer(1000, seconds(1), /*compute=*/seconds(1), now);
  EXPECT_EQ(estimate.WireSecondsPerToken(now), 0.001);
  EXPECT_EQ(estimate.WireSecondsPerToken(now + seconds(60)), std::nullopt);
}

}  // namespace
}  // namespace kvrelay::test
