// Going on with a stream from the tokens that its reader already has.
#include "client/resumption.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

// The pieces of a reader that gets each step by itself, without their text.
std::vector<v1::GenerateStreamResponse> StepsOf(const v1::GenerateResponse& whole) {
  std::vector<v1::GenerateStreamResponse> steps;
  for (const v1::Choice& choice : whole.choices()) {
    steps.resize(std::max<size_t>(steps.size(), choice.token_ids_size()));
    for (int i = 0; i < choice.token_ids_size(); ++i) {
      steps[i].set_seed(whole.seed());
      v1::Choice& gain = *steps[i].add_choices();
      gain.set_index(choice.index());
      gain.add_token_ids(choice.token_ids(i));
      if (i + 1 == choice.token_ids_size()) gain.set_finish_reason(choice.finish_reason());
    }
  }
  return steps;
}

void ExpectResumesAfterAnyStep(Settings settings, const Tokens& prompt) {
  DecodeWorker first(settings);
  settings.num_pages = 8;  // so that the choices preempt each other
  DecodeWorker second(settings);
  const v1::GenerateRequest request = Request(prompt, 40,
                                              "n: 4 logprobs: 0 sampling { temperature: 1 seed: 3 "
                                              "frequency_penalty: 1 presence_penalty: 1 }"
                                              "stopping { min_tokens: 3 stop: 'e t' stop: 'a' }");
  const v1::GenerateResponse whole = first.Generate(request);
  Resumption resumption(request);
  for (const v1::GenerateStreamResponse& step : StepsOf(whole)) {
    resumption.Add(step);
    const v1::GenerateResponse rest = second.Generate(resumption.request());
    std::vector<Tokens> tokens;
    for (const v1::ResumedChoice& had : resumption.request().resume()) {
      tokens.emplace_back(had.token_ids().begin(), had.token_ids().end());
    }
    for (const v1::Choice& gain : rest.choices()) {
      const v1::Choice& expected = whole.choices(gain.index());
      Tokens& all = tokens[gain.index()];
      all.insert(all.end(), gain.token_ids().begin(), gain.token_ids().end());
      EXPECT_TRUE(expected.text().ends_with(gain.text()));
      EXPECT_EQ(gain.finish_reason(), expected.finish_reason());
      EXPECT_EQ(gain.logprobs().rbegin()->sampled().logprob(),
                expected.logprobs().rbegin()->sampled().logprob());
    }
    EXPECT_EQ(tokens, TokensOf(whole));
  }
}

TEST(ResumeTest, AfterAnyStepTheRestHasTheSameTokensAndLogprobs) {
  ExpectResumesAfterAnyStep({}, SomeTokens(21));
  ExpectResumesAfterAnyStep(TestModel("gpt_oss"), {5, 44, 23, 61, 9, 17, 30});
}

TEST(ResumeTest, TextThatWasHeldBackForAStopIsNeitherLostNorLeaked) {
  DecodeWorker decode;
  v1::TokenizeRequest text;
  text.set_text("qz");
  text.set_add_special_tokens(false);
  const v1::TokenizeResponse letters = decode.client().Tokenize(text).value();
  ASSERT_EQ(letters.token_ids_size(), 2);
  decode.model().Dictate(5, {letters.token_ids(0), letters.token_ids(1)});
  const auto rest = [&](std::string_view stop) {
    const std::string more = Cat("sampling { seed: 0 } stopping { stop: '", stop,
                                 "' } resume { token_ids: ", letters.token_ids(0), " }");
    return decode.Generate(Request(SomeTokens(5), 2, more)).choices(0).text();
  };
  EXPECT_EQ(rest("qz"), "");
  EXPECT_EQ(rest("qq"), "qz");
  EXPECT_EQ(rest("xx"), "z");
}

TEST(ResumeTest, TokensThatTheRequestCannotHaveGivenAreRefused) {
  const DecodeWorker decode;
  for (const auto& [more, cause] :
       {std::pair{"resume { token_ids: 5 }", "needs the seed"},
        {"sampling { seed: 1 } n: 2 resume { token_ids: 5 }", "resume has 1 choices"},
        {"sampling { seed: 1 } resume { token_ids: 1024 }", "resume holds token id 1024"},
        {"sampling { seed: 1 } resume { finished: true }", "without tokens"},
        {"sampling { seed: 1 } resume { token_ids: [5, 5, 5, 5] }", "past token 4"},
        {"sampling { seed: 1 } stopping { stop_token_ids: 6 } resume { token_ids: [6, 5] }",
         "past token 1"}}) {
    EXPECT_THAT(decode.client().Generate(Request(SomeTokens(5), 4, more)).status(),
                StatusIs(absl::StatusCode::kInvalidArgument, cause));
  }
}

}  // namespace
}  // namespace kvrelay::test
