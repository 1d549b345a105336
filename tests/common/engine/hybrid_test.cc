// A model with a recurrent state, which counts as three pages.
#include <gmock/gmock.h>

#include "tests/common/engine/reuse.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

constexpr RigExtras kHybrid{.is_hybrid = true};

TEST(HybridTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  for (const bool is_contiguous : {false, true}) {
    for (const int max_drafts : {0, 6}) {
      Rig rig(/*num_pages=*/36, nullptr,
              {.budget = {.max_batch = 6, .prefill_chunk = 7},
               .max_drafts = max_drafts,
               .ignores_draft_costs = true},
              {is_contiguous, /*draft_error_period=*/3, /*is_hybrid=*/true});
      ExpectRightAsRequestsComeAndGo(rig);
      const EngineStats stats = rig.engine.stats();
      EXPECT_GT(stats.num_preemptions, 10);
      EXPECT_GT(stats.totals.num_cached_tokens, 100);
      EXPECT_EQ(stats.totals.num_accepted_tokens > 100, max_drafts > 0);
    }
  }
}

TEST(HybridTest, ADeviceThatRefusesMemoryForStatesOnlySlowsRequestsDown) {
  Rig rig(/*num_pages=*/64, nullptr, {}, kHybrid);
  rig.store.state_capacity = 2;
  ExpectRightAsRequestsComeAndGo(rig);
  EXPECT_GT(rig.store.num_refusals, 10);
}

TEST(HybridTest, ASequenceMayFillAllThatASingleStateLeavesOfThePool) {
  Rig rig(/*num_pages=*/13, nullptr, {}, kHybrid);
  ASSERT_EQ(rig.engine.limits().max_tokens(), 40);
  CountHits(rig, SomeTokens(20));
  // It starts from a snapshot that it has no room to leave in the cache, and then forks.
  const Answer& longest = rig.Start(SomeTokens(36), 100, 2);
  rig.Drain();
  ExpectRight(longest);
  EXPECT_EQ(longest.last.usage.num_cached_tokens, 12);
  EXPECT_EQ(longest.choices[1].size(), 4);
}

TEST(HybridTest, APromptIsReusedUpToAFewTokensBeforeItsEnd) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  EXPECT_EQ(CountHits(rig, SomeTokens(50)), 0);
  EXPECT_EQ(CountHits(rig, SomeTokens(50)), 40);
  EXPECT_EQ(CountHits(rig, Joined(SomeTokens(46), SomeTokens(20, 1))), 40);
}

TEST(HybridTest, APrefixThatTwoPromptsShareIsReusedByTheThird) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  const auto prompt = [](int seed) { return Joined(SomeTokens(30), SomeTokens(30, seed)); };
  EXPECT_EQ(CountHits(rig, prompt(1)), 0);
  EXPECT_EQ(CountHits(rig, prompt(2)), 0);
  EXPECT_EQ(CountHits(rig, prompt(3)), 28);
}

TEST(HybridTest, ALongPromptHasSnapshotsAtIntervals) {
  Rig rig(/*num_pages=*/400, nullptr, {}, kHybrid);
  CountHits(rig, SomeTokens(700));
  EXPECT_EQ(CountHits(rig, SomeTokens(600)), 512);
}

TEST(HybridTest, AnAnswerThatIsResentIsReusedFromItsOnlySnapshot) {
  for (const int max_drafts : {0, 5}) {
    Rig rig(/*num_pages=*/128, nullptr, {.max_drafts = max_drafts, .ignores_draft_costs = true},
            {.draft_error_period = 3, .is_hybrid = true});
    CountHits(rig, SomeTokens(5), 104);
    // 108 tokens have KV, in 27 pages.
    EXPECT_EQ(rig.engine.stats().pages.num_cached, 27 + 3);
    EXPECT_EQ(CountHits(rig, Joined(SomeTokens(5), rig.answers[0].choices[0])), 96);
  }
}

TEST(HybridTest, ASessionGoesOnFromItsOwnStateAndGoesBackToTheNearestSnapshot) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  const std::shared_ptr<Snapshot> session = SnapshotAfter(rig, Generating(SomeTokens(50), 7));
  for (const auto& [num_kept, num_cached] : {std::pair(57, 57), {49, 40}, {57, 57}, {39, 0}}) {
    const Answer& answer = rig.Start(Continuing(session, num_kept, {1, 2}));
    rig.Drain();
    ExpectRight(answer);
    EXPECT_EQ(answer.last.usage.num_cached_tokens, num_cached);
  }
}

TEST(HybridTest, ASessionWithAnUnknownTokenGoesOnButCannotGoBack) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  const std::shared_ptr<Snapshot> session = SnapshotAfter(rig, Generating(SomeTokens(20), 1));
  const std::vector<Token> expected = ChainModel::Continue(Joined(session->tokens, {1}), 3);
  session->provenance.NoteEmbeddingAt(4);
  session->tokens[4] = kNoToken;

  const Answer& back = rig.Start(Continuing(session, 15, {1}));
  const Answer& on = rig.Start(Continuing(session, 21, {1}));
  rig.Drain();
  EXPECT_TRUE(absl::IsFailedPrecondition(*back.last.outcome));
  EXPECT_THAT(MessageOf(*back.last.outcome), HasSubstr("its token 4 is an embedding or has no id"));
  EXPECT_EQ(on.choices[0], expected);
}

TEST(HybridTest, ARequestThatStillHasItsEmbeddingsGoesBack) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  Request request = Generating(SomeTokens(20), 1);
  request.input.tokens[4] = kNoToken;
  request.input.embeddings = std::make_shared<Embeddings>(Embeddings{.indices = {4}});
  Request back = Continuing(SnapshotAfter(rig, request), 15, {1});
  back.input.embeddings = request.input.embeddings;
  const Answer& answer = rig.Start(back);
  rig.Drain();
  std::vector<Token> seen = answer.prompt;
  seen[4] = 0;  // The model ignores the embedding, and sees this id in its place.
  EXPECT_EQ(answer.choices[0], ChainModel::Continue(seen, 3));
}

TEST(HybridTest, ASessionThatCannotGoBackDoesNotRunAheadOfAStop) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  const std::shared_ptr<Snapshot> session = SnapshotAfter(rig, Generating(SomeTokens(20), 1));
  session->provenance.NoteEmbeddingAt(4);
  Request request = Continuing(session, 21, {1});
  request.keep = Keep::kSnapshot;
  TaskOf(request).needs_confirmation = true;
  Answer& answer = rig.Start(request);
  rig.Drain();
  EXPECT_EQ(answer.choices[0].size(), 1);
  rig.engine.StopAt(answer.last.handle, 0, 1);
  rig.Drain();
  EXPECT_EQ(std::exchange(answer.last.kept, nullptr)->snapshot.size(), 23);
}

TEST(HybridTest, AWindowIsRefusedWithTheReason) {
  Rig rig(/*num_pages=*/128, nullptr, {}, kHybrid);
  Request request = Generating(SomeTokens(5), 5);
  request.window = Window{1, 2, 4};
  EXPECT_THAT(MessageOf(rig.TryStart(request).status()), HasSubstr("has recurrent layers"));
}

}  // namespace
}  // namespace kvrelay::test
