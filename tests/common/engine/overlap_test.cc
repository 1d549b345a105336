// Steps whose pass is started before the step before has ended.
#include <gmock/gmock.h>

#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

int64_t NumOverlapped(const Rig& rig) { return rig.engine.stats().totals.num_overlapped_steps; }

TEST(OverlapTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  for (const RigExtras& extras :
       {RigExtras{}, {.is_contiguous = true}, {.window = {5, {true, false}}}}) {
    for (const int max_drafts : {0, 4}) {
      Rig rig(/*num_pages=*/19, nullptr,
              {.budget = {.max_batch = 6, .prefill_chunk = 7},
               .max_drafts = max_drafts,
               .ignores_draft_costs = true,
               .overlaps = true},
              extras);
      ExpectRightAsRequestsComeAndGo(rig);
      EXPECT_GT(NumOverlapped(rig), 500);
      EXPECT_GT(rig.engine.stats().num_preemptions, 10);
    }
  }
}

TEST(OverlapTest, ADeviceThatRefusesMemoryOnlySlowsRequestsDown) {
  Rig rig(/*num_pages=*/200, nullptr, {.budget = {.max_batch = 6}, .overlaps = true});
  rig.store.capacity = 24;
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.store.num_refusals, 0);
}

TEST(OverlapTest, EveryDecodeStepButTheFirstIsStartedAheadAndNoPassIsWasted) {
  Rig rig(/*num_pages=*/32, nullptr, {.overlaps = true});
  const Answer& shorter = rig.Start(SomeTokens(5), /*max_tokens=*/6);
  const Answer& longer = rig.Start(SomeTokens(7, 2), /*max_tokens=*/20, /*n=*/2);
  rig.Drain();
  ExpectRight(shorter);
  ExpectRight(longer);
  EXPECT_EQ(rig.model.num_passes(), 20);
  EXPECT_EQ(NumOverlapped(rig), 20 - 2);
}

TEST(OverlapTest, ANewPromptWaitsOnlyForThePassThatHasBeenStarted) {
  Rig rig(/*num_pages=*/32, nullptr, {.overlaps = true});
  const Answer& stream = rig.Start(SomeTokens(5), /*max_tokens=*/30);
  for (int step = 0; step < 4; ++step) rig.engine.Step();
  const Answer& late = rig.Start(SomeTokens(9, 2), /*max_tokens=*/3);
  rig.engine.Step();
  rig.engine.Step();
  EXPECT_EQ(stream.choices[0].size(), 6);
  EXPECT_EQ(late.choices[0].size(), 1);
  rig.Drain();
  ExpectRight(stream);
  ExpectRight(late);
}

// Notes whether a pass may still have been running when it was given pages to write to.
struct WatchingSource final : KvSource {
  int min_tokens() const override { return 8; }
  void Fetch(KvImport /*import*/, Done done) override {
    was_model_finished = model->is_finished();
    done({.is_declined = true});
  }

  const ChainModel* model = nullptr;
  std::optional<bool> was_model_finished;
};

TEST(OverlapTest, ATransferGetsACancelledSequencesPagesOnlyAfterItsStartedPassHasEnded) {
  WatchingSource source;
  Rig rig(/*num_pages=*/4, &source, {.overlaps = true});
  source.model = &rig.model;
  const Answer& cancelled = rig.Start(SomeTokens(5), /*max_tokens=*/10);
  for (int step = 0; step < 3; ++step) rig.engine.Step();
  ASSERT_FALSE(rig.model.is_finished());
  cancelled.cancel.request_stop();
  const Answer& imported = rig.Start(SomeTokens(12, 2), /*max_tokens=*/2);
  rig.Drain();
  EXPECT_EQ(source.was_model_finished, true);
  ExpectRight(imported);
}

TEST(OverlapTest, AContextWindowGivesTheSameTokens) {
  const auto generate = [](bool overlaps) {
    Rig rig(/*num_pages=*/16, nullptr, {.overlaps = overlaps});
    Request request = Generating(SomeTokens(5), 80, /*num_choices=*/2, /*temperature=*/1);
    request.window = Window{1, 2, kPageSize};
    const Answer& answer = rig.Start(request);
    rig.Drain();
    EXPECT_EQ(NumOverlapped(rig) > 40, overlaps);
    return answer.choices;
  };
  EXPECT_EQ(generate(true), generate(false));
}

TEST(OverlapTest, AHybridsStepsDoNotOverlap) {
  Rig rig(/*num_pages=*/36, nullptr, {.overlaps = true}, {.is_hybrid = true});
  const Answer& answer = rig.Start(SomeTokens(5), /*max_tokens=*/10);
  rig.Drain();
  ExpectRight(answer);
  EXPECT_EQ(NumOverlapped(rig), 0);
}

}  // namespace
}  // namespace kvrelay::test
