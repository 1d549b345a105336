#include "common/runtime/speculation/draft_tree.h"
#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

EngineOptions Drafting(int max_drafts) {
  return {.budget = {.max_batch = 6, .prefill_chunk = 7},
          .max_drafts = max_drafts,
          .ignores_draft_costs = true};
}

TEST(SpeculationTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  for (const bool is_contiguous : {false, true}) {
    Rig rig(/*num_pages=*/24, nullptr, Drafting(12), {is_contiguous, /*draft_error_period=*/3});
    ExpectRightAsRequestsComeAndGo(rig);
    const EngineStats stats = rig.engine.stats();
    EXPECT_GT(stats.num_preemptions, 10);
    EXPECT_GT(stats.totals.num_accepted_tokens, stats.totals.num_generated_tokens / 4);
    EXPECT_GT(stats.totals.num_draft_tokens, stats.totals.num_accepted_tokens);
  }
}

TEST(SpeculationTest, ADraftOffTheLikeliestPathIsAcceptedAndItsKvMovedIntoPlace) {
  Rig rig(/*num_pages=*/64, nullptr, Drafting(kMaxDraftTokens), {.draft_error_period = 1});
  const Answer& answer = rig.Start(SomeTokens(5), 60);
  rig.Drain();
  ExpectRight(answer);
  EXPECT_GT(rig.engine.stats().totals.num_accepted_tokens, 20);

  // Those pages were published.
  std::vector<Token> longer = answer.prompt;
  longer.insert(longer.end(), answer.choices[0].begin(), answer.choices[0].end());
  const Answer& next = rig.Start(longer, 5);
  rig.Drain();
  ExpectRight(next);
  EXPECT_EQ(next.last.usage.num_cached_tokens, 64);
}

TEST(SpeculationTest, SampledTokensAreThoseOfAnEngineWithoutDraftsInFarFewerPasses) {
  Rig plain(/*num_pages=*/128), drafting(128, nullptr, Drafting(8), {.draft_error_period = 0});
  for (Rig* rig : {&plain, &drafting}) {
    rig->Start(SomeTokens(6), 100, 3, 0.8F);
    rig->Drain();
  }
  EXPECT_EQ(drafting.answers[0].choices, plain.answers[0].choices);
  EXPECT_NE(plain.answers[0].choices[0], plain.answers[0].choices[1]);
  EXPECT_LT(drafting.model.num_passes(), plain.model.num_passes() / 3);
}

TEST(SpeculationTest, DraftsStopShortOfTheContextAndOfTheTokenLimit) {
  EngineOptions options = Drafting(kMaxDraftTokens);
  options.max_context = 30;
  Rig rig(/*num_pages=*/64, nullptr, options, {.draft_error_period = 0});
  const Answer &limited = rig.Start(SomeTokens(3), 4), &full = rig.Start(SomeTokens(7), 100);
  rig.Drain();
  ExpectRight(limited);
  ExpectRight(full);
  EXPECT_EQ(limited.choices[0].size(), 4);
  EXPECT_EQ(full.choices[0].size(), 23);
}

TEST(SpeculationTest, StopTokensAndMinTokensActAmongDraftsAsTheyDoWithout) {
  const std::vector<Token> greedy = ChainModel::Continue(SomeTokens(5), 12);
  for (int min_tokens = 0; min_tokens < 10; ++min_tokens) {
    Rig plain(/*num_pages=*/64), drafting(64, nullptr, Drafting(12), {.draft_error_period = 0});
    Request request = Generating(SomeTokens(5), 12);
    TaskOf(request).stop.min_tokens = min_tokens;
    TaskOf(request).stop.tokens = {greedy[5]};
    for (Rig* rig : {&plain, &drafting}) {
      rig->Start(request);
      rig->Drain();
    }
    EXPECT_EQ(drafting.answers[0].choices, plain.answers[0].choices) << min_tokens;
    EXPECT_EQ(drafting.answers[0].choices[0].size() == 6, min_tokens <= 5) << min_tokens;
    EXPECT_GT(drafting.answers[0].last.usage.num_accepted_draft_tokens, 0);
  }
}

}  // namespace
}  // namespace kvrelay::test
