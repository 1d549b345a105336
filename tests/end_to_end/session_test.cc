// Turns and edits over gRPC, held to requests without a session.
#include <cmath>
#include <map>

#include "kvrelay/v1/prefill.pb.h"
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;
using Code = absl::StatusCode;

// The logits of a turn that follows an edit.
std::vector<LogitRow> LogitsAfter(const std::string& edit, DecodeWorker& decode, v1::Usage& usage) {
  const TestSession session(decode.client());
  session.Append(SomeTokens(100));
  EXPECT_OK(session.Edit(edit));
  usage = session.Generate(Request(SomeTokens(40, 2))).usage();
  return decode.model().TakeLogits();
}

TEST(SessionTurnTest, ShipsOnlyNewTokensAndGivesTheBitsOfTheWholePrompt) {
  Pair pair({.page_size = 32, .num_threads = 2}, {});
  const TestSession session(pair.decode.client());
  Tokens all;
  for (int turn = 0; turn < 4; ++turn) {
    const int num_old = std::ssize(all);
    const v1::GenerateResponse response = session.Generate(Request(SomeTokens(45, turn)));
    EXPECT_EQ(response.usage().cached_tokens(), num_old);
    ExpectRemote(response, 44);
    EXPECT_EQ(response.usage().kv_bytes_uploaded() > 0, turn > 0);

    all = Join(all, SomeTokens(45, turn));
    DecodeWorker alone;
    all = Join(all, TokensOf(alone.Generate(Request(all)))[0]);
    EXPECT_TRUE(pair.decode.model().TakeLogits() == alone.model().TakeLogits());
    EXPECT_EQ(session.tokens(), all);
  }
  EXPECT_EQ(pair.prefill.stats().totals.num_computed_tokens, 4 * 44);
}

TEST(SessionTurnTest, WithoutUploadsThePrefillWorkerComputesTheHistory) {
  Pair pair({.uploads_history = false});
  const TestSession session(pair.decode.client());
  session.Generate(Request(SomeTokens(40), 9));
  const v1::GenerateRequest whole = Request(Join(session.tokens(), SomeTokens(20, 2)));
  const v1::GenerateResponse response = session.Generate(Request(SomeTokens(20, 2)));
  ExpectRemote(response, 19);
  EXPECT_EQ(response.usage().kv_bytes_uploaded(), 0);
  EXPECT_EQ(TokensOf(response), Alone(whole));

  ASSERT_OK(session.Edit("remove { start: 3 stop: 9 }"));
  ExpectRemote(session.Generate(Request(SomeTokens(20, 3))), 0);
}

TEST(SessionTurnTest, AnEditedSessionGoesThroughThePrefillWorkerBitForBit) {
  Pair pair({.page_size = 5}, {});
  DecodeWorker alone;
  for (const char* edit :
       {"remove { start: 20 stop: 33 }", "remove { start: 64 stop: 100 }",
        "gather { offset: 4 indices: [9, 50, 51] } positions: POSITION_MODE_COMPACT",
        "window { sink: 1 recent: 2 } positions: POSITION_MODE_COMPACT"}) {
    v1::Usage usage, unused;
    EXPECT_TRUE(LogitsAfter(edit, pair.decode, usage) == LogitsAfter(edit, alone, unused)) << edit;
    EXPECT_EQ(usage.remote_tokens(), 39) << usage.fallback();
  }
}

TEST(SessionTurnTest, UploadedKvStaysOutOfThePrefillWorkersCache) {
  PrefillWorker prefill;
  DecodeWorker decode({.remote_prefill_min = 60}, {prefill.address()});
  const TestSession session(decode.client());
  session.Append(SomeTokens(48));
  EXPECT_GT(session.Append(SomeTokens(64, 2)).usage().kv_bytes_uploaded(), 0);
  ASSERT_TRUE(prefill.BecomesIdle());
  EXPECT_EQ(prefill.stats().pages.num_cached, 0);
}

TEST(SessionTurnTest, AHandOffThatBreaksAfterTheUploadChangesNoBit) {
  Pair pair;
  pair.decode.set_tamper([](v1::PrefillResponse& message) {
    return message.chunk().layer() == 1 ? absl::UnavailableError("cut") : absl::OkStatus();
  });
  DecodeWorker alone;
  v1::Usage usage, unused;
  const char* const edit = "remove { start: 20 stop: 33 }";
  EXPECT_TRUE(LogitsAfter(edit, pair.decode, usage) == LogitsAfter(edit, alone, unused));
  EXPECT_THAT(usage.fallback(), HasSubstr("cut"));
  EXPECT_GT(usage.kv_bytes_uploaded(), 0);
}

TEST(SessionTurnTest, AResentPromptKeepsTheCommonPrefixAndDropsTheRest) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  session.Generate(Request(SomeTokens(50)));
  const Tokens prompt = Join(SomeTokens(21), {1, 2, 1});
  const v1::GenerateResponse response = session.Generate(Request(prompt, 4, "resend: true"));
  EXPECT_EQ(response.usage().cached_tokens(), 21);
  EXPECT_EQ(TokensOf(response), Alone(Request(prompt)));
  EXPECT_EQ(session.tokens(), Join(prompt, TokensOf(response)[0]));
}

TEST(SessionTurnTest, AResentPromptGetsItsOwnAnswerWhateverWasEdited) {
  DecodeWorker decode, alone;
  for (const char* edit : {"remove { start: 5 stop: 20 }", "remove { start: 20 stop: 40 }",
                           "remove { start: 5 stop: 20 } positions: POSITION_MODE_COMPACT"}) {
    const TestSession session(decode.client());
    session.Append(SomeTokens(40));
    ASSERT_OK(session.Edit(edit));
    const Tokens prompt = Join(session.tokens(), {7, 8});
    session.Generate(Request(prompt, 4, "resend: true"));
    alone.Generate(Request(prompt));
    EXPECT_TRUE(decode.model().TakeLogits() == alone.model().TakeLogits()) << edit;
    EXPECT_TRUE(session.Get().session().derived_from_tokens());
  }
}

TEST(SessionTurnTest, ATurnWithoutAPromptGoesOn) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  v1::GenerateRequest more = Request({}, 5);
  more.clear_token_ids();
  EXPECT_THAT(decode.client().Generate(session.Turn(more)), FailsWith("empty"));
  session.Generate(Request(SomeTokens(13), 3));
  session.Generate(more);
  EXPECT_EQ(session.tokens(), Join(SomeTokens(13), Alone(Request(SomeTokens(13), 8))[0]));
}

TEST(SessionChatTest, TurnTenComputesOnlyItsNewTokensAndAnswersAsTheWholeChatWould) {
  DecodeWorker decode;
  const TestSession session(decode.client());
  v1::GenerateRequest whole = Ask("");
  whole.mutable_chat()->clear_messages();
  for (int turn = 1; turn <= 10; ++turn) {
    const v1::GenerateRequest request = Ask(turn % 2 == 0 ? "What is a page?" : "Who are you?");
    const int num_old = session.Get().session().tokens();
    const int64_t num_computed = decode.stats().totals.num_computed_tokens;
    const v1::GenerateResponse response = session.Generate(request);
    EXPECT_EQ(response.usage().cached_tokens(), num_old);
    EXPECT_EQ(decode.stats().totals.num_computed_tokens - num_computed,
              session.Get().session().tokens() - num_old);

    whole.mutable_chat()->MergeFrom(request.chat());
    EXPECT_EQ(TokensOf(response), Alone(whole));
    v1::ChatMessage& answer = *whole.mutable_chat()->add_messages();
    answer.set_role("assistant");
    answer.set_content(response.choices(0).text());
  }
  EXPECT_EQ(session.Get().messages(19).content(), whole.chat().messages(19).content());
}

TEST(SessionChatTest, AnEditedChatClosesEachMessageOnce) {
  DecodeWorker decode;
  const TestSession session(decode.client());
  ASSERT_OK(decode.client().AppendToSession(
      session.With<v1::AppendToSessionRequest>("chat { messages { role: 'user' content: 'one' } "
                                               "messages { role: 'assistant' content: 'two' } }")));
  const std::string first =
      "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\ntwo<|im_end|>\n";
  EXPECT_EQ(session.text(), first);
  ASSERT_OK(session.Edit("remove { start: 0 stop: 1 }"));

  std::string expected = first.substr(std::string("<|im_start|>").size());
  // An answer that ends itself, one that is cut short, and one more.
  for (const bool ends : {true, false, true}) {
    const std::string more =
        ends ? "sampling { logit_bias { key: 2 value: 100 } }"
             : "stopping { ignore_eos: true } sampling { logit_bias { key: 2 value: -100 } }";
    const std::string answer = session.Generate(Ask("next", more)).choices(0).text();
    expected += "<|im_start|>user\nnext<|im_end|>\n<|im_start|>assistant\n" + answer;
    EXPECT_EQ(session.text(), expected + (ends ? "<|im_end|>" : ""));
    expected += "<|im_end|>\n";
  }
}

TEST(SessionChatTest, AForkAtAnEarlierTurnForgetsTheLaterMessages) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  session.Generate(Ask("Who are you?"));
  const int length = session.Get().session().tokens();
  const std::vector<Tokens> second = TokensOf(session.Generate(Ask("What is a page?")));
  const TestSession fork = session.Fork(Cat("length: ", length));
  EXPECT_EQ(fork.Get().messages_size(), 2);
  EXPECT_EQ(TokensOf(fork.Generate(Ask("What is a page?"))), second);
  EXPECT_EQ(fork.tokens(), session.tokens());
}

TEST(SessionChatTest, ResentAndContinuedAnswersKeepTheirPlaces) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  v1::GenerateRequest whole = Ask("Who are you?", "resend: true");
  std::string answer = session.Generate(whole).choices(0).text();
  v1::GenerateRequest more = whole;
  more.clear_chat();
  more.clear_resend();
  answer += session.Generate(more).choices(0).text();
  EXPECT_EQ(session.Get().messages(1).content(), answer);

  const int length = session.Get().session().tokens();
  whole.mutable_chat()->mutable_messages()->CopyFrom(session.Get().messages());
  whole.MergeFrom(Ask("What is a page?"));
  session.Generate(whole);
  EXPECT_EQ(session.Edit(Cat("truncate: ", length))->session().messages(), 2);
}

TEST(SessionApiTest, InfoAndTotalsCountSharedPagesOnce) {
  const DecodeWorker decode;
  const int64_t page_bytes = decode.client().GetCacheStats().value().page_bytes();
  const TestSession parent(decode.client(), "name: 'parent' ttl_seconds: 500");
  EXPECT_EQ(parent.Append(SomeTokens(40)).session().shared_pages(), 0);
  const v1::Session fork = parent.Fork("name: 'fork' length: 35").Append({7}).session();
  EXPECT_EQ(fork.pages(), 3);
  EXPECT_EQ(fork.shared_pages(), 2);
  EXPECT_EQ(fork.bytes(), 3 * page_bytes);
  EXPECT_EQ(fork.ttl_seconds(), 500);

  const v1::SessionTotals totals = decode.client().ListSessions({}).value().totals();
  EXPECT_EQ(totals.ShortDebugString(),
            Cat("sessions: 2 tokens: 76 pages: 4 shared_pages: 2 pool_bytes: ", 4 * page_bytes));
  EXPECT_EQ(decode.client()
                .ListSessions(Parse<v1::ListSessionsRequest>("name: 'fork'"))
                ->sessions(0)
                .id(),
            fork.id());
  EXPECT_EQ(parent.Edit("pop: 8")->session().pages(), 2);
  EXPECT_THAT(parent.Edit("pop: 33"), StatusIs(Code::kInvalidArgument, "32 tokens"));
  EXPECT_THAT(
      decode.client().DeleteSession(parent.With<v1::DeleteSessionRequest>("only_if_empty: true")),
      FailsWith("not empty"));
  EXPECT_EQ(parent.Edit("clear {}")->session().pages(), 0);
  EXPECT_EQ(parent.Get().session().name(), "parent");
}

TEST(SessionApiTest, AnUnknownIdIsNeverAFreshSession) {
  const DecodeWorker decode;
  const TestSession unknown(decode.client(), Parse<v1::Session>("id: 'nobody'"));
  EXPECT_THAT(decode.client().Generate(unknown.Turn(Request({5}))),
              StatusIs(Code::kNotFound, "nobody"));
  EXPECT_THAT(unknown.Edit("clear {}"), StatusIs(Code::kNotFound, "nobody"));
  EXPECT_THAT(decode.client().Generate(Request({5}, 1, "resend: true")), FailsWith("session_id"));
  EXPECT_EQ(decode.client().ListSessions({})->sessions_size(), 0);
}

TEST(SessionApiTest, LearnedPositionsAllowKeepAndRefuseToMove) {
  const DecodeWorker decode(TestModel("gpt2"));
  const TestSession session(decode.client());
  session.Append(Tokens(300, 7));
  EXPECT_THAT(session.Edit("remove { stop: 200 } positions: POSITION_MODE_COMPACT"),
              StatusIs(Code::kFailedPrecondition, "learned positions"));
  EXPECT_THAT(decode.client().Generate(Request({5}, 1, "window { recent: 2 }")),
              FailsWith("learned positions"));
  EXPECT_EQ(session.Edit("remove { stop: 200 }")->session().next_position(), 300);
  EXPECT_EQ(session.Generate(Request({5}, 100)).usage().completion_tokens(), 19);
  EXPECT_THAT(decode.client().Generate(session.Turn(Request({5}))),
              FailsWith("span 322 positions"));
}

TEST(SessionFaultTest, SessionsThatAreNeverClosedWedgeNothing) {
  const Pair pair({.num_pages = 8});
  std::vector<TestSession> sessions;
  for (int i = 0; i < 10; ++i)
    sessions.emplace_back(pair.decode.client()).Append(SomeTokens(70, i));
  EXPECT_EQ(sessions[0].Get().session().residence(), v1::RESIDENCE_TOKENS);
  const v1::GenerateRequest largest = Request(SomeTokens(124, 77));
  EXPECT_EQ(TokensOf(pair.decode.Generate(largest)), Alone(largest));
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(TokensOf(sessions[i].Generate(Request({9}))),
              Alone(Request(Join(SomeTokens(70, i), {9}))));
  }
}

TEST(SessionFaultTest, AFailedOrCancelledTurnChangesNothing) {
  DecodeWorker decode({.engine = {.max_context = 200}});
  const TestSession session(decode.client());
  session.Append(SomeTokens(21));
  ASSERT_OK(session.Edit("remove { start: 2 stop: 4 }"));
  const std::vector<Tokens> expected = TokensOf(session.Fork().Generate(Request({9})));
  const std::string before = session.Get().DebugString();

  const auto fails = [&](const v1::GenerateRequest& request) {
    return decode.client().Generate(session.Turn(request));
  };
  EXPECT_THAT(fails(Request(SomeTokens(300))), FailsWith("context limit"));
  EXPECT_THAT(fails(Request({9}, 4, "n: 2")), FailsWith("fork"));
  decode.model().EditLogits([](int position, std::span<float> logits) {
    if (position == 23) logits[0] = NAN;
  });
  EXPECT_THAT(fails(Request({9}, 9)), StatusIs(Code::kInternal, "not finite"));
  // This one cannot end before the worker has heard of its cancellation.
  decode.model().EditLogits(
      [](int, std::span<float>) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  EXPECT_THAT(decode.client().GenerateStream(session.Turn(Request({5, 6}, 190, "resend: true")),
                                             [](auto&) { return false; }),
              StatusIs(Code::kCancelled, ""));
  ASSERT_TRUE(Eventually([&] { return decode.stats().num_running == 0; }));
  decode.model().EditLogits([](int, std::span<float>) {});

  EXPECT_EQ(session.Get().DebugString(), before);
  EXPECT_EQ(TokensOf(session.Generate(Request({9}))), expected);
}

TEST(SessionFaultTest, TurnsAtOnceAreOrdered) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  std::vector<std::future<v1::GenerateResponse>> turns;
  turns.reserve(4);
  for (int i = 0; i < 4; ++i)
    turns.push_back(GenerateAsync(decode.client(), session.Turn(Request(SomeTokens(9, i), 5))));
  std::map<int, Tokens> by_start;
  for (int i = 0; i < 4; ++i) {
    const v1::GenerateResponse response = turns[i].get();
    by_start[response.usage().cached_tokens()] = Join(SomeTokens(9, i), TokensOf(response)[0]);
  }
  Tokens all;
  for (const auto& [start, turn] : by_start) {
    const Tokens prompt = Join(all, {turn.begin(), turn.begin() + 9});
    all = Join(prompt, Alone(Request(prompt, 5))[0]);
  }
  EXPECT_EQ(by_start.size(), 4);
  EXPECT_EQ(session.tokens(), all);
}

}  // namespace
}  // namespace kvrelay::test
