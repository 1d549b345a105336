// What a worker believes about other workers, and its links to them.
#include "common/transfer/link_table.h"
#include "decode_service/migration/membership.h"
#include "decode_service/routing/prefill_estimate.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using std::chrono::seconds;

TEST(PrefillEstimateTest, APrefixIsHeldInWholeBlocksForItsTenantUntilARestart) {
  std::vector<Token> tokens = SomeTokens(200);
  PrefillEstimate estimate;
  estimate.NoteEnd(estimate.NoteStart({tokens, 1}, 200));
  EXPECT_EQ(estimate.CountHeld({tokens, 1}), 192);
  EXPECT_EQ(estimate.CountHeld({tokens, 2}), 0);
  tokens[100] ^= 1;
  EXPECT_EQ(estimate.Work({tokens, 1}, 200, Clock::now()), 200 - 96);
  estimate.ForgetPrefixes();
  EXPECT_EQ(estimate.CountHeld({tokens, 1}), 0);
}

TEST(PrefillEstimateTest, OtherWorkersTokensCountUntilTheyMustHaveBeenComputed) {
  const PrefixHashes ours(SomeTokens(300, 1), kNoTenant), next(SomeTokens(100, 2), kNoTenant);
  const TimePoint now = Clock::now();
  PrefillEstimate estimate;
  EXPECT_EQ(estimate.Seconds(next, 100, 100, now), std::nullopt);
  const int num_lacking = estimate.NoteStart(ours, 300);
  estimate.NoteLoad(/*num_queued=*/1300, /*seconds_per_token=*/0.001, 0, now);
  EXPECT_DOUBLE_EQ(*estimate.Seconds(next, 100, 100, now), 1.4);
  EXPECT_DOUBLE_EQ(estimate.Work(next, 100, now + FromSeconds(0.25)), 750 + 300 + 100);
  estimate.NoteEnd(num_lacking);
  EXPECT_DOUBLE_EQ(estimate.Work(next, 100, now + seconds(2)), 100);
  EXPECT_EQ(estimate.Seconds(next, 100, 100, now + seconds(60)), std::nullopt);
}

TEST(RosterTest, APeerThatLeavesWithItsSessionsIsMissedUntilAnotherJoinsOrTimePasses) {
  using Addresses = std::vector<std::string>;
  const TimePoint now = Clock::now();
  Membership roster;
  EXPECT_EQ(roster.Update({"a", "b", "c"}, now), Addresses());
  roster.NoteVacated("c", now);
  EXPECT_EQ(roster.Update({"a"}, now), Addresses{"b"});
  EXPECT_EQ(roster.Update({"a", "d"}, now), Addresses());
  EXPECT_EQ(roster.Update({"a"}, now), Addresses{"d"});
  EXPECT_EQ(roster.Update({"a"}, now + Membership::kMemory + seconds(1)), Addresses());
}

TEST(LinkTableTest, OnlyALinkThatHasLongBeenIdleMakesWay) {
  LinkTable table(2, seconds(1));
  const auto add = [&](const char* peer, int second) {
    return table.Add(std::make_shared<Link>(Link{peer}), TimePoint(seconds(second)));
  };
  EXPECT_EQ(*add("a", 0), nullptr);
  EXPECT_EQ(*add("b", 1), nullptr);
  EXPECT_THAT(add("c", 59), FailsWith("--max-links"));
  table.Find("a", TimePoint(seconds(60)));
  EXPECT_EQ((*add("c", 61))->peer, "b");
  EXPECT_EQ((*add("c", 62))->peer, "c");
}

TEST(LinkTableTest, ThePauseDoublesUntilATransferWorks) {
  LinkTable table(1, seconds(3));
  const auto pause = [&] {
    table.NoteFailure("a", {});
    int waited = 0;
    while (!table.MayTry("a", TimePoint(seconds(waited)))) ++waited;
    return waited;
  };
  for (const int expected : {3, 6, 12, 24, 48, 96, 192, 384, 600, 600})
    EXPECT_EQ(pause(), expected);
  EXPECT_TRUE(table.MayTry("b", {}));
  table.NoteSuccess("a");
  EXPECT_EQ(pause(), 3);
}

}  // namespace
}  // namespace kvrelay::test
