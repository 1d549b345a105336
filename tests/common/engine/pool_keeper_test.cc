#include "common/engine/pool_keeper.h"

#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

constexpr EngineOptions kSmallSteps{.budget = {.max_batch = 6, .prefill_chunk = 7}};

TEST(PoolKeeperTest, ContiguousSequencesAreForkedPreemptedAndCachedLikeAnyOthers) {
  Rig rig(/*num_pages=*/16, nullptr, kSmallSteps, {.is_contiguous = true});
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.engine.stats().num_preemptions, 20);
  EXPECT_GT(rig.engine.stats().totals.num_cached_tokens, 20);
  EXPECT_LE(rig.store.committed.size(), 17);
}

TEST(PoolKeeperTest, RequestsGetByWhenTheDeviceHasLessMemoryThanThePoolWasPromised) {
  for (const bool is_contiguous : {false, true}) {
    EngineOptions options = kSmallSteps;
    options.max_drafts = 4;
    options.ignores_draft_costs = true;
    Rig rig(/*num_pages=*/200, nullptr, options, {is_contiguous, 3});
    rig.store.capacity = 24;
    ExpectRightAsRequestsComeAndGo(rig);
    EXPECT_GT(rig.store.num_refusals, 20);
  }
}

TEST(PoolKeeperTest, ARequestWaitsForMemoryThatAnotherProcessHas) {
  Rig rig(/*num_pages=*/64);
  rig.store.capacity = 2;
  const Answer& answer = rig.Start(SomeTokens(20), 5);
  rig.Drain();
  EXPECT_FALSE(answer.has_ended);
  rig.store.capacity = 64;
  rig.Drain();
  ExpectRight(answer);
}

TEST(PoolKeeperTest, EveryPageThatDecodingTakesWasPreparedInAnEarlierStep) {
  for (const bool is_contiguous : {false, true}) {
    Rig rig(/*num_pages=*/256, nullptr, kSmallSteps, {is_contiguous});
    rig.Start(SomeTokens(3, 1), 100);
    rig.Start(SomeTokens(2, 2), 100);
    rig.engine.Step();
    std::set<PageId> known = rig.store.committed;
    do {
      EXPECT_TRUE(std::ranges::includes(known, rig.store.committed));
      known.insert(rig.store.prepared.begin(), rig.store.prepared.end());
    } while (rig.engine.Step());
    EXPECT_GT(rig.store.committed.size(), 50);
  }
}

TEST(PoolKeeperTest, OnRequestAllMemoryGoesBackButThatOfRunningRequests) {
  Rig rig(/*num_pages=*/64);
  rig.Start(SomeTokens(100, 1), 1);
  const Answer& running = rig.Start(SomeTokens(10, 2), 20);
  rig.engine.Step();
  EXPECT_EQ(rig.store.committed.size(), 25 + 3);
  rig.engine.ReleaseMemory();
  rig.engine.Step();
  EXPECT_EQ(rig.store.committed.size(), 3);
  rig.Drain();
  ExpectRight(running);
}

TEST(PoolKeeperTest, ACachedPageKeepsItsMemoryForTheIdleTimeAfterItsLastUse) {
  Rig rig(/*num_pages=*/64);
  const TimePoint start = Clock::now();
  PoolKeeper keeper(rig.draft_store, std::chrono::hours(4));
  const std::vector<Token> tokens = SomeTokens(3 * kPageSize);
  {
    Sequence sequence = keeper.cache().Match({});
    std::vector<PageCopy> copies;
    ASSERT_TRUE(sequence.Reserve(std::ssize(tokens) + 1, copies));
    sequence.Publish(tokens);
  }
  const size_t expected[] = {4, 3, 3, 3, 3, 1, 1, 1, 0};
  for (int hour = 0; hour < std::ssize(expected); ++hour) {
    keeper.Tend(start + hour * std::chrono::minutes(61));
    EXPECT_EQ(rig.draft_store.committed.size(), expected[hour]) << hour;
    if (hour == 3) keeper.cache().Match(std::span(tokens).first(kPageSize));
  }
}

}  // namespace
}  // namespace kvrelay::test
