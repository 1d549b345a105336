#include "common/engine/scheduler.h"

#include <gmock/gmock.h>

#include <deque>
#include <optional>

#include "tests/common/engine/scheduler_rig.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

// The scheduler asks a source only for its threshold.
struct ThresholdSource final : KvSource {
  explicit ThresholdSource(int threshold) : threshold_tokens(threshold) {}
  int min_tokens() const override { return threshold_tokens; }
  void Fetch(KvImport, Done) override { ADD_FAILURE(); }
  int threshold_tokens;
};

class SchedulerTest : public ::testing::Test, protected SchedulerRig {
 protected:
  // Adds a request that generates for longer than any test runs.
  const Sequence& Start(int num_tokens, std::optional<int> import_min = std::nullopt,
                        int num_choices = 1) {
    Request request = Generating(SomeTokens(num_tokens, ++num_started_), 500, num_choices);
    if (import_min) request.input.source = &sources_.emplace_back(*import_min);
    return SequenceOf(Add(std::move(request)));
  }

  void Cancel(RequestHandle handle) { scheduler.Abort(handle, absl::CancelledError()); }

  // Fills a prompt, and takes one token out of it.
  std::shared_ptr<const Snapshot> EditedSnapshot() {
    const RequestHandle handle = Add({.input = {SomeTokens(10)},
                                      .task = EditTask{Removal({2, 3}, 10, Gaps::kKeep)},
                                      .keep = Keep::kSnapshot});
    Step(2);
    return std::make_shared<Snapshot>(callers[handle].last.kept->snapshot);
  }

 private:
  int num_started_ = 0;
  std::deque<ThresholdSource> sources_;
};

TEST_F(SchedulerTest, IdleSessionsGiveUpPagesOnlyForANewcomerThatThenFits) {
  PageTable idle = kv.NewTable();
  ASSERT_EQ(idle.Reserve(20), Grant::kOk);
  const KvHandle kept = kv.Keep(std::move(idle), {});
  Start(4);
  Start(72);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 4)));
  EXPECT_TRUE(kept->Locate().is_in_pool);

  Cancel(2);
  Start(56);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(3, 16)));
  EXPECT_FALSE(kept->Locate().is_in_pool);
}

TEST_F(SchedulerTest, ALongPromptGoesInChunksBesideOthersDecoding) {
  Start(4);
  Start(40);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 4), Pair(2, 12)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 16)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 12)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 1)));
}

TEST_F(SchedulerTest, AWaitingSequenceJoinsAsSoonAsABatchSlotIsFree) {
  for (int i = 0; i < 4; ++i) Start(2);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 2), Pair(2, 2), Pair(3, 2)));
  Cancel(2);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(3, 1), Pair(4, 2)));
}

TEST_F(SchedulerTest, ASmallNewcomerDoesNotOvertakeOneThatWaitsForPages) {
  Start(16);
  const Sequence& large = Start(70);
  const Sequence& small = Start(2);
  Step();
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(large.state, SequenceState::kWaiting);
  EXPECT_EQ(small.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, AdmissionLeavesPagesForTheForksToCome) {
  Start(40, /*import_min=*/0, /*num_choices=*/8);
  const Sequence& second = Start(8);
  Step();
  EXPECT_EQ(second.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, TheOldestAdvancesInEveryStepAndTheNewestGivesWayFirst) {
  const Sequence& oldest = Start(4);
  const Sequence& middle = Start(4);
  const Sequence& newest = Start(4);
  while (oldest.tokens.size() <= 80) {
    ASSERT_EQ(Step().front().first, 1);
    if (middle.state == SequenceState::kWaiting) {
      EXPECT_EQ(newest.state, SequenceState::kWaiting);
    }
  }
  EXPECT_EQ(scheduler.num_preemptions(), 2);
}

TEST_F(SchedulerTest, ASequenceThatIsImportingKeepsItsPagesAndDoesNotRun) {
  Start(4);
  const Sequence& importing = Start(56, /*import_min=*/55);
  for (int step = 0; step < 21; ++step) ASSERT_EQ(Step().size(), 1);
  EXPECT_THAT(Step(), IsEmpty());
  EXPECT_EQ(importing.state, SequenceState::kImporting);

  scheduler.FinishImport(2, {.is_declined = true}, {});
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(importing.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, SequencesThatWaitForAPeerHoldUpNoneThatRunsHere) {
  for (int i = 0; i < 4; ++i) Start(4, /*import_min=*/0);
  Start(2);
  EXPECT_THAT(Step(), ElementsAre(Pair(5, 2)));
  EXPECT_EQ(SequenceOf(3).state, SequenceState::kImporting);
  EXPECT_EQ(SequenceOf(4).state, SequenceState::kWaiting);
  Cancel(1);
  Step();
  EXPECT_EQ(SequenceOf(4).state, SequenceState::kImporting);
}

TEST_F(SchedulerTest, APromptWithTooLittleToImportRunsHere) {
  Start(10, /*import_min=*/10);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 10)));
}

TEST_F(SchedulerTest, WhatAnImportDidNotBringIsComputedHere) {
  Start(12, /*import_min=*/0);
  EXPECT_THAT(Step(), IsEmpty());
  scheduler.FinishImport(1, {absl::UnavailableError("gone"), /*num_tokens=*/5}, {});
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 7)));
}

TEST_F(SchedulerTest, AStopSequenceEndsAChoiceOnlyAfterMinTokens) {
  Request request = Generating(SomeTokens(2), 6);
  TaskOf(request).stop.sequences = {{TokenAt(3), TokenAt(4)}};
  Add(request);
  TaskOf(request).stop.min_tokens = 3;
  Add(request);
  Step(10);
  ASSERT_EQ(callers[1].tokens.size(), 3);
  EXPECT_EQ(callers[1].tokens.back().finish_reason, FinishReason::kStop);
  ASSERT_EQ(callers[2].tokens.size(), 6);
  EXPECT_EQ(callers[2].tokens.back().finish_reason, FinishReason::kLength);
}

TEST_F(SchedulerTest, ScoringRunsEveryTokenEvenIfItIsCached) {
  const std::vector<Token> tokens = SomeTokens(9);
  Add({.input = {tokens}, .task = FillTask{}});
  Step();
  Add({.input = {tokens}, .task = ScoreTask{}});
  Step(10);
  EXPECT_EQ(scheduler.totals().num_computed_tokens, 9 + 9);
  std::vector<Token> scored = {tokens.front()};
  for (const Logprobs& each : callers[2].last.prompt_logprobs) scored.push_back(each.sampled.token);
  EXPECT_EQ(scored, tokens);
  EXPECT_THAT(callers[2].tokens, IsEmpty());
}

TEST_F(SchedulerTest, AnEditIsPlannedAsAnOpAndLeavesASnapshotWithAGap) {
  const std::shared_ptr<const Snapshot> snapshot = EditedSnapshot();
  ASSERT_EQ(ops.size(), 1);
  EXPECT_TRUE(std::holds_alternative<EditOp>(ops[0]));
  EXPECT_EQ(snapshot->size(), 9);
  EXPECT_EQ(snapshot->provenance.positions.At(2), 3);
}

TEST_F(SchedulerTest, AHistoryThatCannotBeSwappedInFailsOnlyItsOwnRequest) {
  const std::shared_ptr<const Snapshot> snapshot = EditedSnapshot();
  ASSERT_TRUE(kv.EvictSession());
  swap_in_status = absl::DataLossError("damaged");
  Request turn = Generating(snapshot->tokens, 5);
  turn.input.history = snapshot;
  turn.input.num_history_tokens = snapshot->size();
  Add(turn);
  Start(4);
  EXPECT_THAT(Step(), ElementsAre(Pair(3, 4)));
  EXPECT_EQ(callers[2].last.outcome, swap_in_status);
}

TEST_F(SchedulerTest, AReservationWaitsForPagesAndCountsAsNoRequest) {
  Start(60);
  Add({.task = ReserveTask{10}});
  Step();
  EXPECT_FALSE(callers.contains(2));
  Cancel(1);
  Step();
  EXPECT_EQ(callers[2].last.outcome, absl::OkStatus());
  EXPECT_EQ(scheduler.totals().outcomes.total(), 1);
}

TEST_F(SchedulerTest, LogitsThatAreNotFiniteEndAllChoicesOfTheRequest) {
  Start(4, std::nullopt, /*num_choices=*/2);
  Step();
  are_logits_finite = false;
  Step();
  EXPECT_TRUE(absl::IsInternal(*callers[1].last.outcome));
  EXPECT_EQ(kv.counts().num_in_use, 0);
}

TEST(LongRopeTest, ASequenceIsComputedAgainWhenItOutgrowsTheOriginalContext) {
  SchedulerRig rig(/*original_context=*/8);
  rig.Add(Generating(SomeTokens(7), 10));
  EXPECT_THAT(rig.Step(), ElementsAre(Pair(1, 7)));
  EXPECT_THAT(rig.Step(), ElementsAre(Pair(1, 1)));
  EXPECT_THAT(rig.Step(), ElementsAre(Pair(1, 9)));
  EXPECT_TRUE(rig.SequenceOf(1).provenance.has_long_factors);
}

}  // namespace
}  // namespace kvrelay::test
