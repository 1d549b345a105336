// A caller that finds a stop late must get what max_tokens at that place would have given it.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "tests/common/engine/rig.h"
#include "tests/common/engine/scheduler_rig.h"

namespace kvrelay::test {
namespace {

struct StopCase {
  Keep keep;
  bool has_window;
  int original_context;
  int stop_at;

  Request ToRequest(int max_tokens) const {
    Request request = Generating(SomeTokens(5), max_tokens);
    request.keep = keep;
    if (has_window) request.window = Window{1, 2, 4};
    return request;
  }
};

std::vector<StopCase> AllStopCases() {
  std::vector<StopCase> cases;
  for (const Keep keep : {Keep::kNothing, Keep::kSnapshot}) {
    for (int stop_at = 1; stop_at <= 16; ++stop_at) {
      cases.push_back({keep, /*has_window=*/false, EngineLimits().original_context, stop_at});
      cases.push_back({keep, /*has_window=*/true, EngineLimits().original_context, stop_at});
      cases.push_back({keep, /*has_window=*/false, /*original_context=*/11, stop_at});
    }
  }
  return cases;
}

// All that the rig's only request has left behind.
std::map<std::string, int64_t> Traces(SchedulerRig& rig) {
  const RequestUpdate& last = rig.callers.at(1).last;
  const EngineTotals& totals = rig.scheduler.totals();
  std::map<std::string, int64_t> traces = {
      {"ok", last.outcome == absl::OkStatus()},
      {"completion tokens", last.usage.num_completion_tokens},
      {"generated tokens", totals.num_generated_tokens},
      {"computed tokens", totals.num_computed_tokens},
      {"gaps", std::reduce(totals.token_gap.counts.begin(), totals.token_gap.counts.end())},
      {"cached pages", rig.kv.counts().num_cached},
      {"held pages", rig.kv.counts().num_in_use}};
  if (last.kept) {
    const Snapshot& snapshot = last.kept->snapshot;
    traces["kept tokens"] = snapshot.size();
    traces["last kept token"] = snapshot.tokens.back();
    traces["dropped tokens"] = last.kept->dropped.size();
    traces["long factors"] = snapshot.provenance.has_long_factors;
  }
  return traces;
}

TEST(LateStopTest, HoweverLateAStopIsFoundItLeavesTheSameUsageTotalsAndKv) {
  for (const StopCase& each : AllStopCases()) {
    SchedulerRig exact(each.original_context);
    exact.Add(each.ToRequest(each.stop_at));
    exact.Step(30);

    for (const auto& [steps_per_answer, overlaps] :
         {std::pair(1, false), {3, false}, {30, false}, {1, true}, {3, true}, {30, true}}) {
      SchedulerRig late(each.original_context, /*max_drafts=*/0, overlaps);
      Request request = each.ToRequest(16);
      TaskOf(request).needs_confirmation = true;
      late.Add(request);
      for (int round = 0; round < 30; ++round) {
        late.Step(steps_per_answer);
        const int num_tokens = std::ssize(late.callers[1].tokens);
        if (num_tokens >= each.stop_at) break;
        late.scheduler.Confirm(1, 0, num_tokens);
      }
      late.scheduler.StopAt(1, 0, each.stop_at);
      late.Step(3);
      EXPECT_EQ(Traces(late), Traces(exact))
          << "stop at " << each.stop_at << ", window " << each.has_window << ", context "
          << each.original_context << ", steps per answer " << steps_per_answer << ", overlap "
          << overlaps;
    }
  }
}

TEST(LateStopTest, AChoicePausesWhenItIsTooFarAheadOfItsCaller) {
  SchedulerRig rig;
  Request request = Generating(SomeTokens(5), 50);
  TaskOf(request).needs_confirmation = true;
  TaskOf(request).max_unconfirmed_tokens = 4;
  rig.Add(request);
  rig.Step(20);
  EXPECT_EQ(rig.callers[1].tokens.size(), 4);
  rig.scheduler.Confirm(1, 0, 3);
  rig.Step(20);
  EXPECT_EQ(rig.callers[1].tokens.size(), 7);
}

TEST(LateStopTest, DraftsFromTheStopOnDoNotCountAsAccepted) {
  SchedulerRig rig(EngineLimits().original_context, /*max_drafts=*/8);
  Request request = Generating(SomeTokens(5), 50);
  TaskOf(request).needs_confirmation = true;
  rig.Add(request);
  rig.Step(2);
  ASSERT_EQ(rig.callers[1].tokens.size(), 1 + 1 + 8);
  rig.scheduler.StopAt(1, 0, 5);
  rig.Step();
  // The first token came from the prompt, and the fifth is final.
  EXPECT_EQ(rig.callers[1].last.usage.num_accepted_draft_tokens, 3);
  EXPECT_EQ(rig.scheduler.totals().num_accepted_tokens, 3);
}

TEST(LateStopTest, SnapshotsThatWereCutBackInATightPoolGoOnWithTheRightTokens) {
  for (int variant = 0; variant < 10; ++variant) {
    // In pairs: plain, hybrid and windowed with drafts, and then plain and windowed with overlap.
    const bool overlaps = variant >= 6;
    RigExtras extras{
        .is_contiguous = variant % 2 == 1, .draft_error_period = 3, .is_hybrid = variant / 2 == 1};
    if (variant / 2 == 2 || variant / 2 == 4) extras.window = {5, {true, false}};
    Rig rig(/*num_pages=*/extras.is_hybrid ? 28 : 16, nullptr,
            {.budget = {.max_batch = 4},
             .max_drafts = overlaps ? 0 : 3,
             .ignores_draft_costs = true,
             .overlaps = overlaps},
            extras);
    std::mt19937 random(4);
    for (int round = 0; round < 20; ++round) {
      // The prompts are often equal, so a preempted choice may find unconfirmed tokens cached.
      std::vector<std::pair<Answer*, int>> stops;
      for (int i = 0; i < 4; ++i) {
        Request request = Generating(SomeTokens(6, random() % 2), 30);
        request.keep = Keep::kSnapshot;
        TaskOf(request).needs_confirmation = true;
        stops.emplace_back(&rig.Start(request), 1 + random() % 25);
      }
      std::vector<std::shared_ptr<Snapshot>> snapshots;
      for (int attempt = 0; !stops.empty(); ++attempt) {
        ASSERT_LT(attempt, 1000);
        for (int steps = random() % 12; steps > 0; --steps) rig.engine.Step();
        std::erase_if(stops, [&](const auto& item) {
          auto& [answer, stop_at] = item;
          const int num_tokens = std::ssize(answer->choices[0]);
          if (num_tokens < stop_at) rig.engine.Confirm(answer->last.handle, 0, num_tokens);
          if (num_tokens >= stop_at) rig.engine.StopAt(answer->last.handle, 0, stop_at);
          if (!answer->has_ended) return false;
          snapshots.push_back(std::make_shared<Snapshot>(answer->last.kept->snapshot));
          EXPECT_EQ(snapshots.back()->size(), 6 + stop_at);
          answer->last.kept.reset();
          return true;
        });
      }
      for (const std::shared_ptr<Snapshot>& snapshot : snapshots) {
        Request next = Generating(snapshot->tokens, 3);
        next.input.tokens.push_back(7);
        next.input.history = snapshot;
        next.input.num_history_tokens = snapshot->size();
        rig.Start(next);
      }
      rig.Drain();
    }
    for (const Answer& answer : rig.answers) ExpectRight(answer);
    EXPECT_GT(rig.engine.stats().num_preemptions, 10);
  }
}

}  // namespace
}  // namespace kvrelay::test
