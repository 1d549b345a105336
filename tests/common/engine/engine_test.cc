#include "common/engine/engine.h"

#include <set>

#include "common/base/work_queue.h"
#include "common/engine/kv_export.h"
#include "tests/common/engine/rig.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::Each;

// Keeps each import for the test to finish.
struct HeldSource final : KvSource {
  int min_tokens() const override { return 0; }
  void Fetch(KvImport fetched, Done fetch_done) override {
    import.emplace(std::move(fetched));
    done = std::move(fetch_done);
  }
  std::optional<KvImport> import;
  Done done;
};

// Copies from another engine, on threads of its own, while that one computes.
struct EngineSource final : KvSource {
  explicit EngineSource(Engine& prefill) : engine(prefill) {}
  int min_tokens() const override { return 0; }

  void Fetch(KvImport import, Done done) override {
    EXPECT_TRUE(threads->Submit([this, import = std::move(import),
                                 done = std::move(done)]() mutable { done(Copy(import)); }));
  }

  ImportResult Copy(const KvImport& import) {
    const auto source = KvExport::Start(engine, {import.tokens}).value();
    const std::stop_callback cancel(import.stop, [&] { source->Cancel(); });
    std::vector<int> cursors(ChainModel::kNumLayers, import.first_position);
    ExportProgress progress;
    while (!progress.outcome) {
      progress = source->Await(progress.revision, Clock::now() + kWaitTimeout);
      for (int layer = 0; layer < std::ssize(progress.num_ready); ++layer) {
        for (int& position = cursors[layer]; position < progress.num_ready[layer]; ++position) {
          float slot[4];
          const PinnedPages& from = source->pages();
          from.store().Gather(from.Slots(layer, position, 1), DType::kF32, slot);
          import.pages.store().Scatter(import.pages.Slots(layer, position, 1), DType::kF32, slot);
        }
      }
    }
    return {*progress.outcome, std::ranges::min(cursors) - import.first_position};
  }

  Engine& engine;
  std::unique_ptr<WorkQueue> threads = std::make_unique<WorkQueue>(8, 1000);
};

TEST(EngineTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  Rig rig(/*num_pages=*/16, nullptr, {.budget = {.max_batch = 6, .prefill_chunk = 7}});
  ExpectRightAsRequestsComeAndGo(rig);
  const EngineStats stats = rig.engine.stats();
  EXPECT_GT(stats.num_preemptions, 20);
  EXPECT_GT(stats.pages.num_evictions, 20);
  EXPECT_GT(stats.totals.num_cached_tokens, 20);
}

TEST(EngineTest, ForksComputeThePromptOnceAndShareItsPages) {
  Rig rig(/*num_pages=*/64);
  const Answer& answer = rig.Start(SomeTokens(41), 3, 8, 1.0f);
  rig.engine.Step();
  rig.engine.Step();
  EXPECT_EQ(rig.engine.stats().pages.num_shared, 10);
  EXPECT_EQ(rig.num_held_pages(), 10 + 8);
  rig.Drain();
  EXPECT_EQ(rig.engine.stats().totals.num_computed_tokens, 41 + 8 * 2);
  EXPECT_GT(std::set(answer.choices.begin(), answer.choices.end()).size(), 4);
}

TEST(EngineTest, ACancelledImportHoldsItsPagesUntilTheTransferLetsGo) {
  HeldSource source;
  Rig rig(/*num_pages=*/16, &source);
  Answer& answer = rig.Start(SomeTokens(20), 1);
  rig.Drain();
  answer.cancel.request_stop();
  rig.Drain();
  EXPECT_TRUE(absl::IsCancelled(*answer.last.outcome));
  EXPECT_TRUE(source.import->stop.stop_requested());
  EXPECT_EQ(rig.num_held_pages(), 5);

  source.done({.num_tokens = 19});
  source.import.reset();
  rig.Drain();
  EXPECT_EQ(rig.engine.stats().pages.num_free, 16);
}

TEST(EngineTest, AFailedImportIsComputedHereAndCounted) {
  HeldSource source;
  Rig rig(/*num_pages=*/16, &source);
  const Answer& answer = rig.Start(SomeTokens(20), 4);
  rig.Drain();
  source.done({absl::UnavailableError("gone")});
  source.import.reset();
  rig.Drain();
  ExpectRight(answer);
  EXPECT_EQ(answer.last.usage.num_completion_tokens, 4);
  EXPECT_EQ(answer.last.usage.fallback, "gone");
  EXPECT_EQ(rig.engine.stats().totals.fallbacks.total(), 1);
}

TEST(EngineTest, AnExportIsReadableChunkByChunkAndOutlastsItsRequest) {
  Rig rig(/*num_pages=*/16, nullptr, {.budget = {.prefill_chunk = 8}});
  auto exported = KvExport::Start(rig.engine, {SomeTokens(20)}).value();
  rig.engine.Step();
  EXPECT_THAT(exported->Await(0, Clock::now()).num_ready, Each(8));
  rig.Drain();
  EXPECT_EQ(exported->Await(0, Clock::now()).outcome, absl::OkStatus());
  EXPECT_EQ(rig.num_held_pages(), 5);
  exported.reset();
  rig.Drain();
  EXPECT_EQ(rig.num_held_pages(), 0);
}

TEST(EngineTest, AFullQueueRefusesUntilThereIsRoom) {
  Rig rig(/*num_pages=*/16, nullptr, {.max_requests = 2});
  rig.Start(SomeTokens(3), 1);
  rig.Start(SomeTokens(3), 1);
  EXPECT_THAT(rig.TryStart(SomeTokens(3), 1),
              StatusIs(absl::StatusCode::kResourceExhausted, "--max-requests"));
  rig.Drain();
  EXPECT_OK(rig.TryStart(SomeTokens(3), 1));
}

TEST(EngineTest, ClosingEndsEveryRequestAndRefusesNewOnes) {
  Rig rig(/*num_pages=*/16);
  const Answer& running = rig.Start(SomeTokens(3), 50);
  rig.engine.Step();
  const Answer& just_submitted = rig.Start(SomeTokens(3), 50);
  rig.engine.Close();
  rig.Drain();
  EXPECT_TRUE(absl::IsUnavailable(*running.last.outcome));
  EXPECT_TRUE(absl::IsUnavailable(*just_submitted.last.outcome));
  EXPECT_THAT(rig.TryStart(SomeTokens(3), 1), FailsWith("shutting down"));
}

TEST(EngineTest, TwoEnginesOnThreadsHandOffWhileRequestsAreCancelled) {
  Rig prefill(/*num_pages=*/24, nullptr, {.budget = {.prefill_chunk = 5}});
  EngineSource source(prefill.engine);
  Rig decode(/*num_pages=*/32, &source);
  const std::jthread prefill_thread([&](const std::stop_token& stop) { prefill.engine.Run(stop); });
  const std::jthread decode_thread([&](const std::stop_token& stop) { decode.engine.Run(stop); });

  std::mt19937 random(2);
  for (int i = 0; i < 200; ++i) {
    Answer& answer = decode.Start(SomeTokens(1 + random() % 40, i % 50), 6, 1 + i % 3);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    if (i % 3 == 0) answer.cancel.request_stop();
  }
  for (const Answer& answer : decode.answers) {
    ASSERT_TRUE(Eventually([&] { return answer.has_ended.load(); }));
    ExpectRight(answer);
  }
  source.threads.reset();
  EXPECT_TRUE(Eventually([&] { return prefill.num_held_pages() + decode.num_held_pages() == 0; }));
  EXPECT_GT(decode.engine.stats().totals.num_remote_tokens, 1000);
  EXPECT_EQ(decode.engine.stats().totals.fallbacks.total(), 0);
}

}  // namespace
}  // namespace kvrelay::test
