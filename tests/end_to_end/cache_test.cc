// Prefix hits, forks, preemption and small pools, through a pair of workers.
#include <algorithm>
#include <atomic>
#include <optional>

#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::Each;
using ::testing::SizeIs;

constexpr char kSampled[] = "sampling { temperature: 3 seed: 7 } ";

// The choices in full: with logprobs, even a small error in the KV shows.
std::string ChoicesOf(const v1::GenerateResponse& response) {
  std::string text;
  for (const v1::Choice& choice : response.choices()) text += choice.DebugString();
  return text;
}

std::string ChoicesAlone(const v1::GenerateRequest& request) {
  return ChoicesOf(DecodeWorker().Generate(request));
}

TEST(CacheTest, ARepeatedPromptShipsNothingButItsTail) {
  Pair pair;
  const v1::GenerateRequest request = Request(SomeTokens(100), 4, "logprobs: 1");
  const v1::GenerateResponse cold = pair.decode.Generate(request);
  const v1::GenerateResponse warm = pair.decode.Generate(request);
  EXPECT_EQ(cold.usage().cached_tokens(), 0);
  EXPECT_EQ(warm.usage().cached_tokens(), 96);
  ExpectRemote(warm, 3);
  EXPECT_EQ(warm.usage().kv_bytes_received() * 33, cold.usage().kv_bytes_received());
  EXPECT_EQ(ChoicesOf(warm), ChoicesOf(cold));
}

TEST(CacheTest, AWholePromptHitStillRunsItsLastToken) {
  Pair pair;
  const v1::GenerateRequest request = Request(SomeTokens(32), 20, "logprobs: 1");
  const std::string first = ChoicesOf(pair.decode.Generate(request));
  const v1::GenerateResponse second = pair.decode.Generate(request);
  EXPECT_EQ(second.usage().cached_tokens(), 16);
  EXPECT_EQ(ChoicesOf(second), first);
}

TEST(CacheTest, TheNextTurnFindsTheLastAnswerInTheCache) {
  Pair pair;
  Tokens history = SomeTokens(20);
  const Tokens answer = TokensOf(pair.decode.Generate(Request(history, 30)))[0];
  history.insert(history.end(), answer.begin(), answer.end());
  const v1::GenerateRequest next = Request(history, 4, "logprobs: 1");
  const v1::GenerateResponse response = pair.decode.Generate(next);
  EXPECT_EQ(response.usage().cached_tokens(), 48);
  EXPECT_EQ(ChoicesOf(response), ChoicesAlone(next));
}

TEST(CacheTest, EightEqualPromptsAtOnceNeverReadEachOthersUnfinishedPages) {
  const v1::GenerateRequest request = Request(SomeTokens(200), 8, "logprobs: 1");
  const std::string expected = ChoicesAlone(request);
  for (const int remote_prefill_min : {0, 999}) {
    Pair pair(
        {.engine = {.budget = {.prefill_chunk = 24}}, .remote_prefill_min = remote_prefill_min});
    pair.prefill.model().FillPoolWithNan();
    pair.decode.model().FillPoolWithNan();
    std::vector<std::future<v1::GenerateResponse>> pending;
    for (int i = 0; i < 8; ++i) pending.push_back(GenerateAsync(pair.decode.client(), request));
    for (auto& response : pending) EXPECT_EQ(ChoicesOf(response.get()), expected);
  }
}

TEST(CacheTest, HashCollisionsNeverServeAnotherPromptsKv) {
  Pair pair({.engine = {.pool_knobs = {.hash_mask = 0xf}}});
  const Tokens common_page = SomeTokens(17, 99);
  for (int round = 0; round < 2; ++round) {
    for (int seed = 0; seed < 24; ++seed) {
      Tokens prompt = SomeTokens(16, seed);
      prompt.insert(prompt.end(), common_page.begin(), common_page.end());
      const v1::GenerateRequest request = Request(prompt, 1, "logprobs: 1");
      const v1::GenerateResponse response = pair.decode.Generate(request);
      EXPECT_EQ(response.usage().cached_tokens(), round == 0 ? 0 : 32);
      EXPECT_EQ(ChoicesOf(response), ChoicesAlone(request));
    }
  }
}

TEST(CacheTest, EightChoicesCostOnePrefillAndOneTransferAndShareThePrompt) {
  Gate forked;
  Pair pair;
  pair.decode.model().OnLayer([&](int) {
    if (pair.decode.stats().totals.num_generated_tokens > 0) forked.Pass();
  });
  auto pending =
      GenerateAsync(pair.decode.client(), Request(SomeTokens(100), 5, Cat(kSampled, "n: 8")));
  ASSERT_TRUE(forked.IsReached());
  const v1::GetCacheStatsResponse cache = pair.decode.client().GetCacheStats().value();
  EXPECT_EQ(cache.shared_pages(), 6);
  EXPECT_EQ(cache.in_use_pages(), 6 + 8);
  forked.Open();

  const v1::GenerateResponse response = pending.get();
  ExpectRemote(response, 99);
  EXPECT_THAT(TokensOf(response), ::testing::AllOf(SizeIs(8), Each(SizeIs(5))));
  EXPECT_EQ(response.usage().shared_pages(), 7);
  EXPECT_EQ(response.usage().completion_tokens(), 40);
  EXPECT_EQ(pair.decode.stats().totals.num_handoffs, 1);
  EXPECT_EQ(pair.prefill.stats().totals.num_computed_tokens, 99);
  EXPECT_EQ(pair.decode.stats().totals.num_computed_tokens, 1 + 8 * 4);
}

TEST(CacheTest, EachForkHasTheLogitsOfItsOwnTokensComputedAfresh) {
  for (const int length : {15, 16, 17}) {
    Pair pair;
    const Tokens prompt = SomeTokens(length);
    const v1::GenerateResponse response =
        pair.decode.Generate(Request(prompt, 20, Cat(kSampled, "n: 3 logprobs: 1")));
    for (const v1::Choice& choice : response.choices()) {
      Tokens tokens = prompt;
      tokens.insert(tokens.end(), choice.token_ids().begin(), choice.token_ids().end() - 1);
      const v1::GenerateResponse afresh =
          DecodeWorker().Generate(Request(tokens, 1, "logprobs: 1"));
      EXPECT_EQ(choice.logprobs(19).top(0).DebugString(),
                afresh.choices(0).logprobs(0).top(0).DebugString());
    }
  }
}

TEST(CacheTest, ForksOfAForkThatIsStillRunningShareItsPagesAndOutliveIt) {
  Pair pair;
  const v1::GenerateRequest parent = Request(SomeTokens(17), 2000, Cat(kSampled, "n: 2"));
  Tokens history = SomeTokens(17);
  const Tokens second = Alone(Request(history, 40, Cat(kSampled, "n: 2")))[1];
  history.insert(history.end(), second.begin(), second.end());
  const v1::GenerateRequest children = Request(history, 30, Cat(kSampled, "n: 3 logprobs: 1"));

  std::optional<Abandonable> running(std::in_place, pair.decode.address().ToString(), parent);
  ASSERT_TRUE(Eventually([&] { return pair.decode.stats().totals.num_generated_tokens > 80; }));
  v1::GenerateResponse response;
  EXPECT_OK(pair.decode.client().GenerateStream(children, [&](const auto& piece) {
    running.reset();
    MergePiece(piece, response);
    return true;
  }));
  EXPECT_EQ(response.usage().cached_tokens(), 48);
  EXPECT_EQ(ChoicesOf(response), ChoicesAlone(children));
}

TEST(CacheTest, ForksMayEndInEveryOrderAndLeaveTheirSiblingsUnchanged) {
  Pair pair;
  for (const int length : {15, 16, 17}) {
    const v1::GenerateRequest whole = Request(SomeTokens(length), 12, Cat(kSampled, "n: 4"));
    const std::vector<Tokens> expected = Alone(whole);
    std::vector<int> lengths = {3, 5, 8, 11};
    do {
      // A choice's own first tokens, as a stop sequence, end it and no other.
      v1::GenerateRequest request = whole;
      std::vector<Tokens> cut;
      for (int i = 0; i < 4; ++i) {
        const Tokens& stop =
            cut.emplace_back(expected[i].begin(), expected[i].begin() + lengths[i]);
        request.mutable_stopping()->add_stop_token_sequences()->mutable_ids()->Add(stop.begin(),
                                                                                   stop.end());
      }
      EXPECT_EQ(TokensOf(pair.decode.Generate(request)), cut);
      EXPECT_TRUE(pair.decode.BecomesIdle());
    } while (std::ranges::next_permutation(lengths).found);
  }
  EXPECT_EQ(pair.decode.stats().totals.num_handoffs, 3 * 24);
}

TEST(CacheTest, WhatCanNeverFitThePoolIsRefusedOrCutAndBlocksNobody) {
  Pair pair({.num_pages = 8});
  const Client& client = pair.decode.client();
  EXPECT_THAT(client.Generate(Request(SomeTokens(129))),
              StatusIs(absl::StatusCode::kInvalidArgument, "raise --kv-memory"));
  EXPECT_THAT(client.Generate(Request(SomeTokens(5), 4, "n: 100")), FailsWith("n = 100"));
  const v1::GenerateResponse cut = pair.decode.Generate(Request(SomeTokens(120), 24));
  EXPECT_EQ(cut.usage().completion_tokens(), 8);
  EXPECT_EQ(cut.choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);

  const v1::GenerateRequest crowded = Request(SomeTokens(5), 100, Cat(kSampled, "n: 8"));
  EXPECT_EQ(TokensOf(pair.decode.Generate(crowded)), Alone(crowded));
  EXPECT_EQ(TokensOf(pair.decode.Generate(Request({5}))), Alone(Request({5})));
}

TEST(CacheTest, WithoutMaxTokensAChoiceEndsAtTheContextLimit) {
  Pair pair({.engine = {.max_context = 64}});
  v1::GenerateRequest request = Request(SomeTokens(60));
  request.mutable_stopping()->clear_max_tokens();
  const v1::GenerateResponse response = pair.decode.Generate(request);
  EXPECT_EQ(response.usage().completion_tokens(), 4);
  EXPECT_EQ(response.choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST(CacheTest, APreemptedRequestGivesTheSameStreamAndUsage) {
  const v1::GenerateRequest request = Request(
      SomeTokens(20), 100, Cat(kSampled, "n: 2 logprobs: 1 sampling { frequency_penalty: 1 }"));
  const v1::GenerateResponse undisturbed = Stream(Pair().decode.client(), request);

  // An older request is slowed down until this one is in the engine beside it.
  Pair pair({}, {.num_pages = 12});
  std::atomic<bool> has_joined = false;
  pair.decode.model().OnLayer([&](int) {
    if (pair.decode.stats().totals.num_remote_tokens > 4) has_joined = true;
    if (!has_joined) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
  auto older = GenerateAsync(pair.decode.client(), Request(SomeTokens(5, 2), 180));
  ASSERT_TRUE(Eventually([&] { return pair.decode.stats().totals.num_generated_tokens > 0; }));
  const v1::GenerateResponse preempted = Stream(pair.decode.client(), request);
  older.get();

  EXPECT_GE(pair.decode.stats().num_preemptions, 2);
  EXPECT_EQ(ChoicesOf(preempted), ChoicesOf(undisturbed));
  EXPECT_EQ(preempted.usage().DebugString(), undisturbed.usage().DebugString());
}

TEST(CacheTest, NanInUnusedSlotsIsNeitherReadNorShipped) {
  Pair pair;
  pair.prefill.model().FillPoolWithNan();
  pair.decode.model().FillPoolWithNan();
  const v1::GenerateRequest request =
      Request(SomeTokens(17 + 1), 20, Cat(kSampled, "n: 2 logprobs: 1"));
  const v1::GenerateResponse response = pair.decode.Generate(request);
  EXPECT_EQ(ChoicesOf(response), ChoicesAlone(request));
  EXPECT_EQ(response.usage().kv_bytes_received(),
            17 * pair.decode.client().GetCacheStats()->page_bytes() / 16);
}

TEST(CacheTest, TheHighestPagesOfAPoolAbove2To32ElementsWork) {
  Pair pair({.num_pages = 100'000,
             .page_size = 128,
             .engine = {.pool_knobs = {.highest_pages_first = true}}});
  const v1::GetCacheStatsResponse cache = pair.decode.client().GetCacheStats().value();
  ASSERT_GT(cache.total_pages() * cache.page_bytes() / 2, int64_t{1} << 32);
  const v1::GenerateRequest request =
      Request(SomeTokens(300), 8, Cat(kSampled, "n: 2 logprobs: 1"));
  const v1::GenerateResponse response = pair.decode.Generate(request);
  ExpectRemote(response, 299);
  EXPECT_EQ(ChoicesOf(response), ChoicesAlone(request));
}

}  // namespace
}  // namespace kvrelay::test
