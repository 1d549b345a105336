#include "common/kv/kv_memory_manager.h"

#include "kernels/cpu/cpu_backend.h"
#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

constexpr EngineOptions kSmallSteps{.budget = {.max_batch = 6, .prefill_chunk = 7}};

TEST(KvMemoryManagerTest, ContiguousSequencesAreForkedPreemptedAndCachedLikeAnyOthers) {
  Rig rig(/*num_pages=*/16, nullptr, kSmallSteps, {.is_contiguous = true});
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.engine.stats().num_preemptions, 20);
  EXPECT_GT(rig.engine.stats().totals.num_cached_tokens, 20);
  EXPECT_LE(rig.store.most_committed, 3 * 16);  // of 29 extents of 16
}

TEST(KvMemoryManagerTest, RequestsGetByWhenTheDeviceHasLessMemoryThanThePoolWasPromised) {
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

TEST(KvMemoryManagerTest, AWindowMovesOnWhereTheDeviceHasNoRoomForTwoOfIt) {
  const auto generate = [](bool is_contiguous, size_t capacity) {
    Rig rig(/*num_pages=*/64, nullptr, {}, {is_contiguous});
    rig.store.capacity = capacity;
    std::vector<Token> tokens;
    EXPECT_OK(rig.generator.Start({.prompt = SomeTokens(10),
                                   .sampling = {.temperature = 0},
                                   .stop = {.max_tokens = 100, .ignore_eos = true},
                                   .window = Window{1, 9, kPageSize}},
                                  [&](const GenerationUpdate& update) {
                                    for (const auto& step : update.steps)
                                      tokens.push_back(step.token);
                                  }));
    rig.Drain();
    EXPECT_EQ(tokens.size(), 100);
    return std::vector(tokens);
  };
  EXPECT_EQ(generate(/*is_contiguous=*/true, 13), generate(/*is_contiguous=*/false, SIZE_MAX));
}

TEST(KvMemoryManagerTest, ChoicesAreAdmittedOnlyWithRoomForTheirCopiesOfThePrompt) {
  Rig rig(/*num_pages=*/60, nullptr, {}, {.is_contiguous = true});
  for (const int seed : {1, 2}) rig.Start(SomeTokens(41, seed), 3, 4);
  rig.Drain();
  for (const Answer& answer : rig.answers) ExpectRight(answer);
  EXPECT_EQ(rig.engine.stats().num_preemptions, 0);
}

TEST(KvMemoryManagerTest, SequencesAtRestGiveWayWhenTheirExtentsTakeMoreMemoryThanThePool) {
  // Each extent takes a granule of 2 MiB, and the pool has 8.
  KvGeometry geometry{4, 4, 128, 16, DType::kF16};
  geometry.layout = ContiguousLayout(128, 16, 256, 8, false).value();
  const auto store = CreateCpuBackend({}).backend->CreateKvStore(geometry, 128);
  KvMemoryManager keeper(*store, std::chrono::hours(1));
  std::deque<PageTable> resting;
  for (int i = 0; i < 30; ++i) {
    std::vector<PageCopy> copies;
    ASSERT_EQ(resting.emplace_back(keeper.cache().Match({})).Reserve(1, copies), Grant::kOk);
    keeper.Tend(Clock::now(), [&] { return resting.pop_front(), true; });
    EXPECT_LE(store->committed_bytes(), 16 << 20);
  }
  EXPECT_GE(resting.size(), 7);
}

TEST(KvMemoryManagerTest, ALayoutWithTooManyIdsIsRefused) {
  EXPECT_OK(ContiguousLayout(1 << 20, 16, 1 << 17, 64, false));
  EXPECT_THAT(ContiguousLayout(1 << 20, 1, 1 << 18, 4096, false), FailsWith("--max-context"));
}

TEST(KvMemoryManagerTest, ARequestWaitsForMemoryThatAnotherProcessHas) {
  Rig rig(/*num_pages=*/64);
  rig.store.capacity = 2;
  const Answer& answer = rig.Start(SomeTokens(20), 5);
  rig.Drain();
  EXPECT_FALSE(answer.has_ended);
  rig.store.capacity = 64;
  rig.Drain();
  ExpectRight(answer);
}

TEST(KvMemoryManagerTest, EveryPageThatDecodingTakesWasPreparedInAnEarlierStep) {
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

TEST(KvMemoryManagerTest, OnRequestAllMemoryGoesBackButThatOfRunningRequests) {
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

TEST(KvMemoryManagerTest, ACachedPageKeepsItsMemoryForTheIdleTimeAfterItsLastUse) {
  Rig rig(/*num_pages=*/64);
  const TimePoint start = Clock::now();
  KvMemoryManager keeper(rig.draft_store, std::chrono::hours(4));
  const std::vector<Token> tokens = SomeTokens(3 * kPageSize);
  {
    PageTable sequence = keeper.cache().Match({});
    std::vector<PageCopy> copies;
    ASSERT_EQ(sequence.Reserve(std::ssize(tokens) + 1, copies), Grant::kOk);
    sequence.Publish(tokens);
  }
  const size_t expected[] = {4, 3, 3, 3, 3, 1, 1, 1, 0};
  for (int hour = 0; hour < std::ssize(expected); ++hour) {
    keeper.Tend(start + hour * std::chrono::minutes(61), [] { return false; });
    EXPECT_EQ(rig.draft_store.committed.size(), expected[hour]) << hour;
    if (hour == 3) keeper.cache().Match(std::span(tokens).first(kPageSize));
  }
}

}  // namespace
}  // namespace kvrelay::test
