// A model with a sliding window of 10 tokens. If one of its two layers has it, a page and a window
// page each count as half a page.
#include <gmock/gmock.h>

#include "common/engine/kv_export.h"
#include "tests/common/engine/reuse.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

RigExtras HalfWindowed() { return {.window = {10, {true, false}}}; }
EngineOptions SmallChunks() { return {.budget = {.prefill_chunk = 14}}; }

// Returns the most pages that were in use after any step.
int DrainAndCountPages(Rig& rig) {
  int most = 0;
  while (rig.engine.Step()) most = std::max(most, rig.num_held_pages());
  return most;
}

// Computes nothing, but writes what the model would.
class TokenSource final : public KvSource {
 public:
  int min_tokens() const override { return 1; }
  bool takes_history() const override { return true; }
  void Fetch(KvImport import, Done done) override {
    offered_history = import.offers_history;
    const int end = std::ssize(import.tokens);
    num_window_slots = end - std::max(import.first_position, import.first_window_position);
    for (int layer = 0; layer < ChainModel::kNumLayers; ++layer) {
      for (int slot = layer == 0 ? end - num_window_slots : import.first_position; slot < end;
           ++slot) {
        const std::vector<float> values(4,
                                        fails ? 299.0F : static_cast<float>(import.tokens[slot]));
        import.pages.store().Scatter(import.pages.Slots(layer, slot, 1), DType::kF32,
                                     values.data());
      }
    }
    done(fails ? ImportResult{absl::DataLossError("cut")}
               : ImportResult{.num_tokens = end - import.first_position});
  }

  bool fails = false;
  bool offered_history = false;
  int num_window_slots = 0;
};

TEST(SlidingWindowTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  for (const SlidingWindow& window :
       {SlidingWindow{10, {true, false}}, {1, {false, true}}, {8, {true, true}}}) {
    for (const bool is_contiguous : {false, true}) {
      for (const int max_drafts : {0, 6}) {
        Rig rig(/*num_pages=*/19, nullptr,
                {.budget = {.max_batch = 6, .prefill_chunk = 7},
                 .max_drafts = max_drafts,
                 .ignores_draft_costs = true},
                {is_contiguous, /*draft_error_period=*/3, /*is_hybrid=*/false, window});
        ExpectRightAsRequestsComeAndGo(rig);
        const EngineStats stats = rig.engine.stats();
        EXPECT_GT(stats.num_preemptions, 10);
        EXPECT_GT(stats.totals.num_cached_tokens, 100);
        EXPECT_EQ(stats.totals.num_accepted_tokens > 100, max_drafts > 0);
      }
    }
  }
}

TEST(SlidingWindowTest, ADeviceThatRefusesMemoryForWindowPagesOnlySlowsRequestsDown) {
  Rig rig(/*num_pages=*/64, nullptr, SmallChunks(), HalfWindowed());
  rig.store.window->capacity = 9;
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.store.window->num_refusals, 10);
}

TEST(SlidingWindowTest, APromptHoldsAWindowAndAChunkAndAStreamOnlyAWindow) {
  Rig rig(/*num_pages=*/400, nullptr, SmallChunks(), HalfWindowed());
  const Answer& prompt = rig.Start(SomeTokens(800), 1);
  EXPECT_EQ(DrainAndCountPages(rig), (200 + 7 + 1) / 2);
  ExpectRight(prompt);
  const Answer& stream = rig.Start(SomeTokens(1, 1), 800);
  EXPECT_EQ(DrainAndCountPages(rig), (200 + 4) / 2);
  ExpectRight(stream);
}

TEST(SlidingWindowTest, TheFreedPagesLetASequenceOutgrowThePool) {
  Rig rig(/*num_pages=*/20, nullptr, SmallChunks(), HalfWindowed());
  ASSERT_EQ(rig.engine.limits().max_tokens(), (2 * 20 - 7) * kPageSize);
  const Answer& longest = rig.Start(SomeTokens(125), 100, 2);
  rig.Drain();
  ExpectRight(longest);
  EXPECT_EQ(longest.choices[1].size(), 7);
}

TEST(SlidingWindowTest, ARequestThatNeedsEveryPageIsHeldToThePoolsSize) {
  Rig rig(/*num_pages=*/20, nullptr, SmallChunks(), HalfWindowed());
  Request request = Generating(SomeTokens(5), 5);
  request.window = Window{1, 80, 1};
  EXPECT_THAT(MessageOf(rig.TryStart(request).status()),
              HasSubstr("holds 80 if none is freed behind the sliding window"));
}

TEST(SlidingWindowTest, FreedPagesServePrefixHitsUntilTheirRoomIsNeeded) {
  const auto count_hits = [](int num_pages) {
    Rig rig(num_pages, nullptr, SmallChunks(), HalfWindowed());
    CountHits(rig, SomeTokens(200));
    EXPECT_EQ(CountHits(rig, SomeTokens(202)), 200);
    return CountHits(rig, Joined(SomeTokens(42), SomeTokens(5, 1)));
  };
  EXPECT_EQ(count_hits(/*num_pages=*/100), 40);
  EXPECT_EQ(count_hits(/*num_pages=*/32), 0);
}

TEST(SlidingWindowTest, ASessionGoesOnFromItsWindowAndRecomputesOneThatItLacks) {
  Rig rig(/*num_pages=*/32, nullptr, SmallChunks(), HalfWindowed());
  const std::shared_ptr<Snapshot> session = SnapshotAfter(rig, Generating(SomeTokens(200), 7));
  EXPECT_EQ(rig.num_held_pages(), (52 + 3 + 1) / 2);
  for (const auto& [num_kept, num_cached] : {std::pair(207, 207), {206, 206}, {50, 0}}) {
    const Answer& answer = rig.Start(Continuing(session, num_kept, {1}));
    rig.Drain();
    ExpectRight(answer);
    EXPECT_EQ(answer.last.usage.num_cached_tokens, num_cached);
  }
}

TEST(SlidingWindowTest, AHandOffBringsOnlyTheLastWindowAndItsMargin) {
  TokenSource source;
  Rig rig(/*num_pages=*/100, &source, SmallChunks(), HalfWindowed());
  EXPECT_EQ(CountHits(rig, SomeTokens(303)), 0);
  EXPECT_EQ(source.num_window_slots, 22);
  EXPECT_EQ(rig.answers[0].last.usage.num_remote_tokens, 302);
  EXPECT_EQ(CountHits(rig, Joined(SomeTokens(295), {1, 2})), 292);
  EXPECT_EQ(CountHits(rig, SomeTokens(200)), 0);
}

TEST(SlidingWindowTest, ALongTurnOffersTheHistorysWindowAndPublishesNoPartOfIt) {
  TokenSource source;
  Rig rig(/*num_pages=*/100, &source, SmallChunks(), HalfWindowed());
  const std::shared_ptr<Snapshot> session = SnapshotAfter(rig, Generating(SomeTokens(40), 2));
  const Answer& turn = rig.Start(Continuing(session, 42, SomeTokens(100, 1)));
  rig.Drain();
  ExpectRight(turn);
  EXPECT_TRUE(source.offered_history);
  EXPECT_EQ(CountHits(rig, {turn.prompt.begin(), turn.prompt.begin() + 46}), 40);
}

TEST(SlidingWindowTest, APromptThatExtendsAHitFitsThePoolWhateverItsLength) {
  for (int num_cached = 90; num_cached < 131; ++num_cached) {
    TokenSource source;
    Rig rig(/*num_pages=*/20, &source, SmallChunks(), HalfWindowed());
    CountHits(rig, SomeTokens(num_cached), 1);
    EXPECT_GT(CountHits(rig, SomeTokens(131), 1), 0);
  }
}

TEST(SlidingWindowTest, ExportsThatWaitForEachOthersWindowPagesDoNotHang) {
  int num_given_up = 0;
  for (int num_pages = 60; num_pages < 110; ++num_pages) {
    Rig rig(num_pages, nullptr, {.budget = {.prefill_chunk = 8}}, {.window = {40, {true, false}}});
    std::vector<std::unique_ptr<KvExport>> exports;
    for (const int priority : {0, -1}) {
      ExportRequest request{
          .tokens = SomeTokens(400), .urgency = {.priority = priority}, .first_kept_slot = 360};
      exports.push_back(KvExport::Start(rig.engine, std::move(request)).value());
      for (int step = 0; step < 20; ++step) rig.engine.Step();
    }
    // A sender lets go of its pages once its export has ended.
    for (int round = 0; round < 2; ++round) {
      rig.Drain();
      std::erase_if(exports, [&](const std::unique_ptr<KvExport>& each) {
        const std::optional<absl::Status> outcome = each->Await(-1, Clock::now()).outcome;
        num_given_up += outcome && absl::IsResourceExhausted(*outcome);
        return outcome.has_value();
      });
    }
    EXPECT_TRUE(exports.empty()) << num_pages;
  }
  EXPECT_GT(num_given_up, 0);
}

TEST(SlidingWindowTest, AHandOffThatBreaksIsComputedHere) {
  TokenSource source;
  source.fails = true;
  Rig rig(/*num_pages=*/50, &source, SmallChunks(), HalfWindowed());
  for (const int length : {8, 30, 300}) CountHits(rig, SomeTokens(length));
  EXPECT_EQ(rig.engine.stats().totals.fallbacks.total(), 3);
}

}  // namespace
}  // namespace kvrelay::test
