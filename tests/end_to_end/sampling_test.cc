// Sampling, validation and what a reply reports, through a pair of workers.
#include <algorithm>
#include <cmath>
#include <set>

#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;

class SamplingTest : public ::testing::Test {
 protected:
  std::vector<Tokens> Generate(std::string_view more, int max_tokens = 16) {
    return TokensOf(pair_.decode.Generate(Request(prompt_, max_tokens, more)));
  }

  // Tokens 10, 11 and 12 get these logits at every position, and all others far less.
  void SetLogits(float first, float second, float third) {
    pair_.decode.model().EditLogits([=](int, std::span<float> logits) {
      std::ranges::fill(logits, -50);
      std::ranges::copy(std::array{first, second, third}, logits.begin() + 10);
    });
  }

  Pair pair_{TestModel("llama")};
  Tokens prompt_ = SomeTokens(20);
};

TEST_F(SamplingTest, ASeededSetOfChoicesRepeatsAndItsMembersDiffer) {
  const std::vector<Tokens> choices = Generate("n: 4 sampling { temperature: 1 seed: 7 }");
  EXPECT_EQ(std::set(choices.begin(), choices.end()).size(), 4);
  EXPECT_EQ(Generate("n: 4 sampling { temperature: 1 seed: 7 }"), choices);
  EXPECT_EQ(Generate("n: 1 sampling { temperature: 1 seed: 7 }")[0], choices[0]);
}

TEST_F(SamplingTest, UnseededRunsDifferAndReportASeedThatRepeatsThem) {
  const v1::GenerateResponse response =
      pair_.decode.Generate(Request(prompt_, 16, "sampling { temperature: 1 }"));
  EXPECT_NE(Generate("sampling { temperature: 1 }"), TokensOf(response));
  EXPECT_EQ(Generate(Cat("sampling { temperature: 1 seed: ", response.seed(), " }")),
            TokensOf(response));
}

TEST_F(SamplingTest, ZeroIsNotTheSameAsAbsent) {
  SetLogits(0.1f, 0, 0);
  EXPECT_THAT(Generate("sampling { temperature: 0 }", 40)[0], Each(10));
  v1::GenerateRequest absent = Request(prompt_, 40, "sampling { seed: 0 }");
  absent.mutable_sampling()->clear_temperature();
  const std::vector<Tokens> sampled = TokensOf(pair_.decode.Generate(absent));
  EXPECT_THAT(sampled[0], ::testing::Contains(11));
  EXPECT_EQ(Generate("sampling { temperature: 1 seed: 0 }", 40), sampled);
}

TEST_F(SamplingTest, EachFilterAndTheBiasReachTheSampler) {
  SetLogits(std::log(0.5f), std::log(0.3f), std::log(0.2f));
  const auto drawn = [&](std::string_view setting) {
    const Tokens tokens = Generate(Cat("sampling { temperature: 1 seed: 1 ", setting, " }"), 64)[0];
    return std::set(tokens.begin(), tokens.end());
  };
  EXPECT_THAT(drawn(""), ElementsAre(10, 11, 12));
  EXPECT_THAT(drawn("top_k: 2"), ElementsAre(10, 11));
  EXPECT_THAT(drawn("top_p: 0.7"), ElementsAre(10, 11));
  EXPECT_THAT(drawn("min_p: 0.5"), ElementsAre(10, 11));
  EXPECT_THAT(drawn("logit_bias { key: 10 value: -100 }"), ElementsAre(11, 12));
}

TEST_F(SamplingTest, RepetitionCountsThePromptAndTheOtherPenaltiesDoNot) {
  prompt_.assign(20, 10);
  SetLogits(4, 3, 1.6f);
  EXPECT_THAT(Generate("sampling { repetition_penalty: 3 }", 4)[0], ElementsAre(11, 12, 10, 10));
  EXPECT_THAT(Generate("sampling { presence_penalty: 1.5 }", 4)[0], ElementsAre(10, 11, 10, 10));
  EXPECT_THAT(Generate("sampling { frequency_penalty: 1.5 }", 4)[0], ElementsAre(10, 11, 10, 12));
}

TEST_F(SamplingTest, LogprobsAreTheModelsOwnWhateverIsFilteredOut) {
  SetLogits(std::log(0.5f), std::log(0.3f), std::log(0.2f));
  const v1::GenerateResponse response = pair_.decode.Generate(
      Request(prompt_, 2, "logprobs: 5 sampling { temperature: 0.5 top_k: 1 }"));
  ASSERT_EQ(response.choices(0).logprobs_size(), 2);
  const v1::Logprobs& logprobs = response.choices(0).logprobs(1);
  EXPECT_NEAR(logprobs.sampled().logprob(), std::log(0.5), 1e-5);
  ASSERT_EQ(logprobs.top_size(), 5);
  EXPECT_EQ(logprobs.top(2).token_id(), 12);
  EXPECT_NEAR(logprobs.top(2).logprob(), std::log(0.2), 1e-5);
  EXPECT_NEAR(logprobs.top(4).logprob(), -50, 1e-4);
}

TEST_F(SamplingTest, LogitsThatAreNotFiniteFailTheRequestAndNotTheWorker) {
  SetLogits(NAN, 0, 0);
  EXPECT_THAT(pair_.decode.client().Generate(Request(prompt_, 4, "n: 3")),
              StatusIs(absl::StatusCode::kInternal, "not finite"));
  SetLogits(0, 0, -50);
  EXPECT_THAT(Generate("")[0], Each(AnyOf(10, 11)));
}

TEST_F(SamplingTest, ABadFieldIsRefusedByNameOnBothCalls) {
  const std::pair<std::string, const char*> cases[] = {
      {"token_ids { ids: -1 }", "the prompt holds token id -1"},
      {"token_ids { ids: 512 }", "the prompt holds token id 512"},
      {"sampling { logit_bias { key: -1 value: 1 } }", "logit_bias holds token id -1"},
      {"sampling { logit_bias { key: 512 value: 1 } }", "logit_bias holds token id 512"},
      {"sampling { logit_bias { key: 5 value: nan } }", "logit_bias"},
      {"stopping { stop_token_ids: -1 }", "stop_token_ids"},
      {"stopping { stop_token_ids: 512 }", "stop_token_ids"},
      {"stopping { stop_token_sequences { ids: 512 } }", "stop_token_sequences"},
      {"stopping { stop_token_sequences {} }", "stop_token_sequences"},
      {"stopping { stop: '' }", "stop string"},
      {"stopping { max_tokens: 0 }", "max_tokens"},
      {"stopping { min_tokens: 5 }", "min_tokens"},
      {"stopping { min_tokens: 2040 max_tokens: 2040 }", "min_tokens"},
      {"sampling { temperature: -1 }", "temperature"},
      {"sampling { temperature: nan }", "temperature"},
      {"sampling { temperature: inf }", "temperature"},
      {"sampling { top_p: 0 }", "top_p"},
      {"sampling { top_k: -2 }", "top_k"},
      {"sampling { min_p: 1.5 }", "min_p"},
      {"sampling { repetition_penalty: 0 }", "repetition_penalty"},
      {"sampling { presence_penalty: 3 }", "presence_penalty"},
      {"sampling { frequency_penalty: -3 }", "frequency_penalty"},
      {"n: 0", "n must be"},
      {"n: 129", "n must be"},
      {"logprobs: 21", "logprobs"},
      {"request_id: 'two\\nlines'", "request_id"},
  };
  const Client& client = pair_.decode.client();
  for (const auto& [field, cause] : cases) {
    const v1::GenerateRequest request = Request(prompt_, 4, field);
    const auto is_refused = StatusIs(absl::StatusCode::kInvalidArgument, cause);
    EXPECT_THAT(client.Generate(request), is_refused) << field;
    EXPECT_THAT(client.GenerateStream(request, [](const auto&) { return false; }), is_refused);
  }
  EXPECT_THAT(client.Generate(Request({})), FailsWith("the prompt is empty"));
  EXPECT_THAT(client.Generate({}), FailsWith("no prompt"));
  EXPECT_THAT(client.Generate(ParseRequest("chat {}")), FailsWith("chat.messages is empty"));
  EXPECT_THAT(client.Generate(Request(SomeTokens(2048))), FailsWith("context limit of 2048"));
  v1::DetokenizeRequest detokenize;
  detokenize.add_token_ids(512);
  EXPECT_THAT(client.Detokenize(detokenize), FailsWith("token id 512"));
}

TEST_F(SamplingTest, EveryPieceCarriesUsageAndATimingSplitThatAddsUp) {
  v1::GenerateStreamResponse last;
  ASSERT_OK(pair_.decode.client().GenerateStream(
      Request(prompt_, 16, "request_id: 'mine'"), [&](const v1::GenerateStreamResponse& piece) {
        const v1::Timing& timing = piece.timing();
        EXPECT_EQ(piece.request_id(), "mine");
        EXPECT_EQ(piece.usage().prompt_tokens(), 20);
        EXPECT_GT(piece.usage().completion_tokens(), last.usage().completion_tokens());
        EXPECT_GT(std::min({timing.queue_ms(), timing.prefill_ms(), timing.transfer_ms()}), 0);
        EXPECT_NEAR(timing.queue_ms() + timing.prefill_ms() + timing.transfer_ms(),
                    timing.first_token_ms(), 1e-6);
        last = piece;
        return true;
      }));
  EXPECT_EQ(last.usage().completion_tokens(), 16);
  EXPECT_GT(last.timing().decode_tokens_per_s(), 0);
}

TEST_F(SamplingTest, AReaderThatNeverReadsHoldsUpNobody) {
  const Abandonable unread(pair_.decode.address().ToString(),
                           Request(prompt_, 300, "n: 8 logprobs: 20"));
  EXPECT_TRUE(Eventually([&] { return pair_.decode.stats().totals.num_generated_tokens == 2400; }));
  EXPECT_EQ(Generate("")[0].size(), 16);
}

TEST_F(SamplingTest, ALongBacklogComesInPiecesThatAnyClientAccepts) {
  constexpr int kNumTokens = 128 * 500;
  size_t largest_bytes = 0;
  v1::GenerateResponse response;
  EXPECT_OK(pair_.decode.client().GenerateStream(
      Request(prompt_, 500, "n: 128 logprobs: 20"), [&](const v1::GenerateStreamResponse& piece) {
        largest_bytes = std::max(largest_bytes, piece.ByteSizeLong());
        MergePiece(piece, response);
        return pair_.decode.BecomesIdle();
      }));
  EXPECT_EQ(response.usage().completion_tokens(), kNumTokens);
  EXPECT_EQ(response.choices(127).logprobs_size(), 500);
  EXPECT_GT(largest_bytes, 512 << 10) << "no backlog formed";
  EXPECT_LT(largest_bytes, 2 << 20);
}

TEST_F(SamplingTest, CancellingAStreamEndsItsWork) {
  pair_.decode.model().OnLayer(
      [](int) { std::this_thread::sleep_for(std::chrono::milliseconds(10)); });
  EXPECT_TRUE(absl::IsCancelled(pair_.decode.client().GenerateStream(
      Request(prompt_, 2000), [](const auto&) { return false; })));
  EXPECT_TRUE(pair_.decode.BecomesIdle());
  EXPECT_LT(pair_.decode.stats().totals.num_generated_tokens, 2000);
}

}  // namespace
}  // namespace kvrelay::test
