// Requests and turns with a window, which pass the context limit.
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

TEST(WindowTest, NothingShiftsUnlessAskedAndAWindowStillEnds) {
  const DecodeWorker decode({.engine = {.max_context = 64}});
  v1::GenerateRequest request = Request(SomeTokens(60));
  request.mutable_stopping()->clear_max_tokens();
  const TestSession session(decode.client());
  const v1::GenerateResponse plain = session.Generate(request);
  EXPECT_EQ(plain.choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(plain.usage().completion_tokens(), 4);
  EXPECT_THAT(decode.client().Generate(session.Turn(Request({9}))), FailsWith("context limit"));

  request.MergeFrom(ParseRequest("window { sink: 1 recent: 3 }"));
  const v1::GenerateResponse windowed = session.Generate(request);
  EXPECT_EQ(windowed.choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(windowed.usage().completion_tokens(), 64);
  EXPECT_EQ(session.Get().session().next_position(), 64 + 60 + 64);
}

TEST(WindowTest, AnswersDependOnNoPageSizeChunkCacheOrPreemption) {
  const v1::GenerateRequest request =
      Request(SomeTokens(150), 200,
              "window { sink: 1 recent: 3 } n: 3 sampling { temperature: 1.5 seed: 4 }");
  const std::vector<Tokens> expected = Alone(request);
  EXPECT_NE(expected[0], expected[1]);
  const Pair tight({},
                   {.num_pages = 20, .page_size = 5, .engine = {.budget = {.prefill_chunk = 7}}});
  tight.decode.Generate(Request(SomeTokens(90)));
  EXPECT_EQ(TokensOf(tight.decode.Generate(request)), expected);
  EXPECT_GT(tight.decode.stats().num_preemptions, 0);
}

TEST(WindowTest, AChatRunsFarPastTheContextLimitInTheWindowsPages) {
  const DecodeWorker decode({.num_pages = 5, .engine = {.max_context = 80}});
  const TestSession session(decode.client());
  for (int turn = 0; turn < 30; ++turn) {
    const std::string answer =
        session.Generate(Ask("Who are you?", "window { sink: 1 recent: 4 }")).choices(0).text();
    EXPECT_THAT(session.text(),
                HasSubstr("Who are you?<|im_end|>\n<|im_start|>assistant\n" + answer));
  }
  EXPECT_GT(session.Get().session().next_position(), 500);
  EXPECT_THAT(decode.client().Generate(Request({5}, 1, "window { sink: 1 recent: 5 }")),
              FailsWith("the window"));
  EXPECT_THAT(decode.client().Generate(Request({5}, 1, "window { sink: 1 }")),
              FailsWith("window.recent"));
}

}  // namespace
}  // namespace kvrelay::test
