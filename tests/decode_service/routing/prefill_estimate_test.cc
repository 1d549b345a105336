#include "decode_service/routing/prefill_estimate.h"

#include <gtest/gtest.h>

#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using std::chrono::seconds;

TEST(PrefillEstimateTest, APrefixIsCachedInWholeBlocksForItsTenantUntilARestart) {
  std::vector<Token> tokens = SomeTokens(200);
  PrefillEstimate estimate;
  estimate.NoteEnd(estimate.NoteStart({tokens, 1}, 200));
  EXPECT_EQ(estimate.CountCached({tokens, 1}), 192);
  EXPECT_EQ(estimate.CountCached({tokens, 2}), 0);
  tokens[100] ^= 1;
  EXPECT_EQ(estimate.TokensToCompute({tokens, 1}, 200, Clock::now()), 200 - 96);
  estimate.ForgetPrefixes();
  EXPECT_EQ(estimate.CountCached({tokens, 1}), 0);
}

TEST(PrefillEstimateTest, OtherWorkersTokensCountUntilTheyMustHaveBeenComputed) {
  const PrefixHashes ours(SomeTokens(300, 1), kNoTenant), next(SomeTokens(100, 2), kNoTenant);
  const TimePoint now = Clock::now();
  PrefillEstimate estimate;
  EXPECT_EQ(estimate.SecondsToFetch(next, 100, 100, now), std::nullopt);
  const int num_uncached = estimate.NoteStart(ours, 300);
  estimate.NoteLoad(/*num_queued=*/1300, /*seconds_per_token=*/0.001, 0, now);
  EXPECT_DOUBLE_EQ(*estimate.SecondsToFetch(next, 100, 100, now), 1.4);
  EXPECT_DOUBLE_EQ(estimate.TokensToCompute(next, 100, now + FromSeconds(0.25)), 750 + 300 + 100);
  estimate.NoteEnd(num_uncached);
  EXPECT_DOUBLE_EQ(estimate.TokensToCompute(next, 100, now + seconds(2)), 100);
  EXPECT_EQ(estimate.SecondsToFetch(next, 100, 100, now + seconds(60)), std::nullopt);
}

}  // namespace
}  // namespace kvrelay::test
