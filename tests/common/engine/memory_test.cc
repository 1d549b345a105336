// How an engine commits and releases the memory of its pages.
#include <algorithm>
#include <set>

#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

const EngineOptions kSmallSteps{.budget = {.max_batch = 6, .prefill_chunk = 7}};

TEST(EngineMemoryTest, ContiguousSequencesAreForkedPreemptedAndCachedLikeAnyOthers) {
  Rig rig(/*num_pages=*/16, nullptr, kSmallSteps, {.is_contiguous = true});
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.engine.stats().num_preemptions, 20);
  EXPECT_GT(rig.engine.stats().totals.num_cached_tokens, 20);
  EXPECT_LE(rig.store.most_committed, 3 * 16);  // of 29 extents of 16
}

TEST(EngineMemoryTest, RequestsGetByWhenTheDeviceHasLessMemoryThanThePoolWasPromised) {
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

TEST(EngineMemoryTest, AWindowMovesOnWhereTheDeviceHasNoRoomForTwoOfIt) {
  const auto generate = [](bool is_contiguous, size_t capacity) {
    Rig rig(/*num_pages=*/64, nullptr, {}, {is_contiguous});
    rig.store.capacity = capacity;
    Request request = Generating(SomeTokens(10), 100);
    request.window = Window{1, 9, kPageSize};
    const Answer& answer = rig.Start(request);
    rig.Drain();
    EXPECT_EQ(answer.choices[0].size(), 100);
    return answer.choices[0];
  };
  EXPECT_EQ(generate(/*is_contiguous=*/true, 13), generate(/*is_contiguous=*/false, SIZE_MAX));
}

TEST(EngineMemoryTest, ChoicesAreAdmittedOnlyWithRoomForTheirCopiesOfThePrompt) {
  Rig rig(/*num_pages=*/60, nullptr, {}, {.is_contiguous = true});
  for (const int seed : {1, 2}) rig.Start(SomeTokens(41, seed), 3, 4);
  rig.Drain();
  for (const Answer& answer : rig.answers) ExpectRight(answer);
  EXPECT_EQ(rig.engine.stats().num_preemptions, 0);
}

TEST(EngineMemoryTest, ARequestWaitsForMemoryThatAnotherProcessHas) {
  Rig rig(/*num_pages=*/64);
  rig.store.capacity = 2;
  const Answer& answer = rig.Start(SomeTokens(20), 5);
  rig.Drain();
  EXPECT_FALSE(answer.has_ended);
  rig.store.capacity = 64;
  rig.Drain();
  ExpectRight(answer);
}

TEST(EngineMemoryTest, ARefusalOfMemoryReleasesTheDraftPagesOfARequestThatHasJustEnded) {
  Rig rig(/*num_pages=*/64, nullptr, {.max_drafts = 4, .ignores_draft_costs = true},
          {.draft_error_period = 3});
  Answer& drafted = rig.Start(SomeTokens(20, 1), 100);
  for (int step = 0; step < 3; ++step) rig.engine.Step();
  ASSERT_FALSE(rig.draft_store.committed.empty());

  drafted.cancel.request_stop();
  rig.store.capacity = 0;
  rig.Start(SomeTokens(100, 2), 5);
  rig.engine.Step();
  ASSERT_GT(rig.store.num_refusals, 0);
  EXPECT_TRUE(rig.draft_store.committed.empty());
}

TEST(EngineMemoryTest, EveryPageThatDecodingTakesWasPreparedInAnEarlierStep) {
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

TEST(EngineMemoryTest, OnRequestAllMemoryGoesBackButThatOfRunningRequests) {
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

}  // namespace
}  // namespace kvrelay::test
