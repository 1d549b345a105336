// Injecting tokens into a stream, held to requests that have them in the prompt.
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::StartsWith;

// Injects each of `injections` in turn, once the output has `num_tokens` or has finished.
Client::Watcher Script(std::vector<std::pair<int, std::string>> injections) {
  return [injections = std::move(injections), next = size_t{0}](const v1::Choice& output,
                                                                size_t) mutable {
    std::optional<v1::Injection> injection;
    if (next < injections.size() &&
        (output.token_ids_size() >= injections[next].first || output.finish_reason())) {
      injection = Parse<v1::Injection>(injections[next++].second);
    }
    return injection;
  };
}

Tokens First(const Tokens& tokens, int count) { return {tokens.begin(), tokens.begin() + count}; }

TEST(InteractionTest, GoesOnFromEachInjectionWithoutANewPrefill) {
  const Tokens prompt = SomeTokens(50);
  const std::string sampling = "sampling { temperature: 1.5 seed: 3 }";
  Tokens expected = Join(First(Alone(Request(prompt, 30, sampling))[0], 5), {7, 8, 9});
  expected = Join(Join(expected, Alone(Request(Join(prompt, expected), 2, sampling))[0]), {11});
  expected = Join(expected, Alone(Request(Join(prompt, expected), 30 - 7, sampling))[0]);

  // Whether the injections come while it generates or after it has finished makes no difference.
  for (const int delay : {0, 1000}) {
    const Pair pair({.remote_prefill_min = 10});
    const TestSession session(pair.decode.client());
    const v1::GenerateResponse response = Succeed(pair.decode.client().Interact(
        session.Turn(Request(prompt, 30, sampling)),
        Script({{6 + delay, "token_position: 5 token_ids { ids: [7, 8, 9] }"},
                {10 + delay, "token_position: 10 token_ids { ids: 11 }"}})));
    EXPECT_EQ(TokensOf(response)[0], expected);
    EXPECT_EQ(response.usage().completion_tokens(), 30);
    EXPECT_EQ(session.tokens(), Join(prompt, expected));
    EXPECT_EQ(pair.prefill.stats().totals.num_computed_tokens, 49);
    // At most three whole answers, and no prompt.
    EXPECT_LE(pair.decode.stats().totals.num_computed_tokens, 1 + 30 + (3 + 25) + (1 + 23));
  }
}

TEST(InteractionTest, ATextOffsetMayCutAToken) {
  const DecodeWorker decode;
  const v1::GenerateRequest request = ParseRequest(
      "chat { messages { role: 'user' content: 'Who are you?' } } sampling { temperature: 0 } "
      "stopping { max_tokens: 9 }");
  const std::string plain = decode.Generate(request).choices(0).text();
  for (size_t offset = 0; offset <= plain.size(); ++offset) {
    const TestSession session(decode.client());
    const v1::GenerateResponse response = Succeed(decode.client().Interact(
        session.Turn(request), Script({{1000, Cat("text_offset: ", offset, " text: ' = 4 €'")}})));
    const std::string& text = response.choices(0).text();
    EXPECT_THAT(text, StartsWith(plain.substr(0, offset) + " = 4 €"));
    EXPECT_THAT(session.text(), ::testing::HasSubstr("assistant\n" + text));
    EXPECT_EQ(session.Get().messages(1).content(), text);
  }
}

TEST(InteractionTest, AnInjectionAfterAStopStringRevivesTheChoice) {
  DecodeWorker decode;
  v1::TokenizeRequest words;
  words.set_text("two and two is");
  const auto ids = decode.client().Tokenize(words).value().token_ids();
  decode.model().Dictate(3, {ids.begin(), ids.end()});
  const v1::GenerateResponse response =
      Succeed(decode.client().Interact(Request({5, 6, 7}, 40, "stopping { stop: ' is' }"),
                                       Script({{1000, "text_offset: 11 text: ' make four'"}})));
  EXPECT_THAT(response.choices(0).text(), StartsWith("two and two make four"));
  EXPECT_GT(response.choices(0).text().size(), 21);
}

TEST(InteractionTest, ABadInjectionEndsTheCallAndLeavesTheSessionAsItWas) {
  const DecodeWorker decode;
  const TestSession session(decode.client());
  const auto result = [&](const std::string& injection, const std::string& more = "") {
    return decode.client().Interact(session.Turn(Request({5, 6}, 4, more)),
                                    Script({{1000, injection}}));
  };
  EXPECT_THAT(result("token_position: 5"), FailsWith("4 tokens sent"));
  EXPECT_THAT(result("text_offset: 999"), FailsWith("text_offset"));
  EXPECT_THAT(result("text: 'where?'"), FailsWith("with a place"));
  EXPECT_THAT(result("token_position: 1 token_ids { ids: 99999 }"), FailsWith("99999"));
  EXPECT_THAT(result("", "window { recent: 2 }"), FailsWith("no window"));
  EXPECT_THAT(result("", "n: 2"), FailsWith("n must be 1"));
  const auto give_up_at_the_end = [](const v1::Choice& output,
                                     size_t) -> absl::StatusOr<std::optional<v1::Injection>> {
    if (output.finish_reason()) return absl::AbortedError("no tool");
    return std::nullopt;
  };
  EXPECT_THAT(decode.client().Interact(session.Turn(Request({5, 6})), give_up_at_the_end),
              FailsWith("no tool"));
  // An edit waits for the turn.
  EXPECT_EQ(session.Edit("pop: 0")->session().tokens(), 0);
}

TEST(InteractionTest, ACallerThatTakesItsTimeHoldsNoPageBack) {
  const DecodeWorker decode({.num_pages = 4});
  const Tokens prompt = SomeTokens(40);
  const Client::Watcher script = Script({{1000, "token_position: 2 token_ids { ids: 7 }"}});
  const v1::GenerateResponse response =
      Succeed(decode.client().Interact(Request(prompt), [&](const v1::Choice& output, size_t end) {
        if (output.finish_reason()) decode.Generate(Request(SomeTokens(60, 2)));
        return script(output, end);
      }));
  const Tokens start = Join(Alone(Request(prompt, 2))[0], {7});
  EXPECT_EQ(TokensOf(response)[0], Join(start, Alone(Request(Join(prompt, start), 2))[0]));
}

}  // namespace
}  // namespace kvrelay::test
