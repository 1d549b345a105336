#include "common/engine/scheduler.h"

#include <gmock/gmock.h>

#include <deque>

#include "kernels/reference/reference_backend.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

class SchedulerTest : public ::testing::Test {
 protected:
  Sequence& Add(int num_tokens, std::optional<int> import_min = std::nullopt) {
    const JobId job = tracks_.size() + 1;
    Sequence& track = tracks_.emplace_back(
        Sequence{.job = job, .tokens = SomeTokens(num_tokens, job), .import_min = import_min});
    scheduler_.Add(track);
    return track;
  }

  // Plays the model's part. Returns each job that ran, with its number of tokens.
  std::vector<std::pair<JobId, int>> Step() {
    std::vector<std::pair<JobId, int>> ran;
    for (const auto& [track, num_tokens] : scheduler_.Schedule().work) {
      ran.emplace_back(track->job, num_tokens);
      track->Advance(num_tokens);
      if (track->num_missing() == 0) track->tokens.push_back(7);
    }
    return ran;
  }

  KvCache cache_{/*num_pages=*/20, /*page_size=*/4};
  const std::unique_ptr<Backend> backend_ = CreateReferenceBackend();
  const std::unique_ptr<KvStore> store_ = backend_->CreateKvStore({1, 1, 2, 4}, 20);
  TaskQueue mailbox_;
  SessionKvCache shelf_{*store_, mailbox_};
  Scheduler scheduler_{cache_, shelf_, {.max_batch = 3, .prefill_chunk = 16}};
  std::deque<Sequence> tracks_;
};

TEST_F(SchedulerTest, TheShelfGivesUpPagesOnlyForANewcomerThatThenFits) {
  PageTable idle = cache_.Match({});
  std::vector<PageCopy> no_copies;
  ASSERT_EQ(idle.Reserve(20, no_copies), Grant::kOk);
  KvHandle kept = shelf_.Keep(std::move(idle), /*can_be_rebuilt=*/true, /*is_publishable=*/true);
  Add(4);
  Sequence& too_long = Add(72);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 4)));
  EXPECT_NE(kept->pages(), nullptr);

  scheduler_.Remove(too_long);
  Add(56);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(3, 16)));
  EXPECT_EQ(kept->pages(), nullptr);
  kept.reset();
  mailbox_.Deliver();
}

TEST_F(SchedulerTest, ALongPromptGoesInChunksBesideOthersDecoding) {
  Add(4);
  Add(40);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 4), Pair(2, 12)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 16)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 12)));
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(2, 1)));
}

TEST_F(SchedulerTest, AWaitingTrackJoinsAsSoonAsASeatIsFree) {
  for (int i = 0; i < 4; ++i) Add(2);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 2), Pair(2, 2), Pair(3, 2)));
  scheduler_.Remove(tracks_[1]);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1), Pair(3, 1), Pair(4, 2)));
}

TEST_F(SchedulerTest, ASmallNewcomerDoesNotOvertakeOneThatWaitsForPages) {
  Add(16);
  const Sequence& large = Add(70);
  const Sequence& small = Add(2);
  Step();
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(large.state, SequenceState::kWaiting);
  EXPECT_EQ(small.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, AdmissionLeavesPagesForTheForksToCome) {
  Add(40, /*import_min=*/0).num_branches = 8;
  const Sequence& second = Add(8);
  Step();
  EXPECT_EQ(second.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, TheOldestAdvancesInEveryStepAndTheNewestGivesWayFirst) {
  const Sequence& oldest = Add(4);
  const Sequence& middle = Add(4);
  const Sequence& newest = Add(4);
  while (oldest.tokens.size() <= 80) {
    ASSERT_EQ(Step().front().first, 1);
    if (middle.state == SequenceState::kWaiting) {
      EXPECT_EQ(newest.state, SequenceState::kWaiting);
    }
  }
  EXPECT_EQ(scheduler_.num_preemptions(), 2);
}

TEST_F(SchedulerTest, ATrackThatIsImportingKeepsItsPagesAndDoesNotRun) {
  Add(4);
  Sequence& importing = Add(56, /*import_min=*/55);
  for (int step = 0; step < 21; ++step) ASSERT_EQ(Step().size(), 1);
  EXPECT_THAT(Step(), IsEmpty());
  EXPECT_EQ(importing.state, SequenceState::kImporting);

  importing.state = SequenceState::kRunning;
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(importing.state, SequenceState::kWaiting);
}

TEST_F(SchedulerTest, TracksThatWaitForAPeerHoldUpNoneThatRunsHere) {
  for (int i = 0; i < 4; ++i) Add(4, /*import_min=*/0);
  Add(2);
  EXPECT_THAT(Step(), ElementsAre(Pair(5, 2)));
  EXPECT_EQ(tracks_[2].state, SequenceState::kImporting);
  EXPECT_EQ(tracks_[3].state, SequenceState::kWaiting);
  scheduler_.Remove(tracks_[0]);
  Step();
  EXPECT_EQ(tracks_[3].state, SequenceState::kImporting);
}

TEST_F(SchedulerTest, APromptWithTooLittleToImportRunsHere) {
  Add(10, /*import_min=*/10);
  EXPECT_THAT(Step(), ElementsAre(Pair(1, 10)));
}

}  // namespace
}  // namespace kvrelay::test
