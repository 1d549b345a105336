// Text in and out: tokenising, templates, streaming and stops, through a pair of workers.
#include <absl/strings/str_replace.h>

#include "tests/end_to_end/workers.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr Token kBos = 1;
constexpr Token kEos = 2;
constexpr Token kPadding = 500;  // the model has it, the tokenizer does not
constexpr char kReplacement[] = "\xEF\xBF\xBD";

// The tokenizer's byte fallback.
Tokens Bytes(std::string_view text) {
  Tokens tokens;
  for (const unsigned char byte : text) tokens.push_back(3 + byte);
  return tokens;
}

Tokens Tokenize(const Client& client, const std::string& text, bool add_special_tokens = false) {
  v1::TokenizeRequest request;
  request.set_text(text);
  request.set_add_special_tokens(add_special_tokens);
  const v1::TokenizeResponse response = client.Tokenize(request).value();
  return {response.token_ids().begin(), response.token_ids().end()};
}

std::string Detokenize(const Client& client, const Tokens& tokens) {
  v1::DetokenizeRequest request;
  request.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  return client.Detokenize(request).value().text();
}

Tokens TokenizeChat(const Client& client, std::string_view chat) {
  v1::TokenizeRequest request;
  *request.mutable_chat() = ParseRequest(Cat("chat {", chat, "}")).chat();
  const v1::TokenizeResponse response = client.Tokenize(request).value();
  return {response.token_ids().begin(), response.token_ids().end()};
}

// Has the model say `output`, and checks that the stream adds up to the unary reply.
v1::Choice Say(DecodeWorker& decode, const Tokens& output, std::string_view more = "") {
  constexpr int kPromptTokens = 20;
  decode.model().Dictate(kPromptTokens, output);
  const v1::GenerateRequest request = Request(SomeTokens(kPromptTokens), output.size(),
                                              Cat("stopping { ignore_eos: false } ", more));
  const v1::GenerateResponse response = decode.Generate(request);
  EXPECT_GT(response.usage().remote_tokens(), 0);
  EXPECT_EQ(response.usage().completion_tokens(), response.choices(0).token_ids_size());
  EXPECT_EQ(Stream(decode.client(), request).choices(0).DebugString(),
            response.choices(0).DebugString());
  return response.choices(0);
}

MATCHER_P3(Ends, text, num_tokens, reason, "") {
  *result_listener << arg.ShortDebugString();
  return arg.text() == text && arg.token_ids_size() == num_tokens && arg.finish_reason() == reason;
}
auto Stops(std::string text, int num_tokens) {
  return Ends(text, num_tokens, v1::FINISH_REASON_STOP);
}
auto RunsOut(std::string text, int num_tokens) {
  return Ends(text, num_tokens, v1::FINISH_REASON_LENGTH);
}

class TextTest : public ::testing::Test {
 protected:
  v1::Choice Say(const Tokens& output, std::string_view more = "") {
    return test::Say(pair_.decode, output, more);
  }
  // A token of the vocabulary that is not a byte.
  Token Piece(const std::string& text) {
    for (Token token = 259; token < kPadding; ++token) {
      if (Detokenize(client_, {Bytes("x")[0], token}) == "x" + text) return token;
    }
    ADD_FAILURE() << "no token for " << text;
    return 0;
  }

  Pair pair_{TestModel("llama")};
  const Client& client_ = pair_.decode.client();
};

TEST_F(TextTest, CharactersSplitAcrossTokensComeOutWholeOrAsReplacements) {
  EXPECT_THAT(Say(Bytes("🌊")), RunsOut("🌊", 4));
  EXPECT_THAT(Say(Bytes("\xF0\x9F")).text(), ::testing::StartsWith(kReplacement));
  EXPECT_THAT(Say(Bytes("\x80")), RunsOut(kReplacement, 1));
}

TEST_F(TextTest, AFirstTokenKeepsItsLeadingSpace) {
  EXPECT_THAT(Say(Tokenize(client_, "the lamp")), RunsOut(" the lamp", 2));
}

TEST_F(TextTest, AnIdThatTheTokenizerLacksDecodesToNothing) {
  EXPECT_THAT(Say({Piece("a"), kPadding, Piece("b")}), RunsOut("ab", 3));
}

TEST_F(TextTest, AStopStringIsFoundAcrossTokensAndNeverLeaks) {
  EXPECT_THAT(Say({Piece("a"), Piece("E"), Piece("N"), Piece("D"), Piece("a")},
                  R"(stopping { stop: "END" })"),
              Stops("a", 4));
  EXPECT_THAT(Say({Piece("EN"), Piece("D"), Piece("a")}, R"(stopping { stop: "END" })"),
              Stops("", 2));
}

TEST_F(TextTest, TextBeforeAStopStringInTheSameTokenIsKept) {
  EXPECT_THAT(Say({Piece("d!"), Piece("a")}, R"(stopping { stop: "!" })"), Stops("d", 1));
}

TEST_F(TextTest, AStopStringMadeOfByteTokensStopsAtOnce) {
  Tokens output = Bytes("?\n\n\n");
  EXPECT_THAT(Say(output, R"(stopping { stop: "\n" })"), Stops("?", 2));
}

TEST_F(TextTest, TheStartOfAStopStringIsFlushedAtTheEnd) {
  EXPECT_THAT(Say({Piece("a"), Piece("EN")}, R"(stopping { stop: "END" })"), RunsOut("aEN", 2));
  EXPECT_THAT(Say({Piece("EN"), kEos}, R"(stopping { stop: "END" })"), Stops("EN", 2));
}

TEST_F(TextTest, TheFirstTokenIsCountedAndStoppedLikeAnyOther) {
  EXPECT_THAT(Say({Piece("a")}), RunsOut("a", 1));
  EXPECT_THAT(Say({Piece("a"), Piece("b")}), RunsOut("ab", 2));
  EXPECT_THAT(Say({kEos, Piece("a")}), Stops("", 1));
}

TEST_F(TextTest, StopTokensAndSequencesAreCountedButNotWritten) {
  const Token a = Piece("a"), b = Piece("b"), c = Piece("c");
  EXPECT_THAT(Say({a, b, c}, Cat("stopping { stop_token_ids: ", b, " }")), Stops("a", 2));
  const std::string aab =
      Cat("stopping { stop_token_sequences { ids: [", a, ",", a, ",", b, "] } }");
  EXPECT_THAT(Say({c, a, a, a, b, c}, aab), Stops("ca", 5));
  EXPECT_THAT(Say({a, a, c, a, a}, aab), RunsOut("aacaa", 5));
  EXPECT_THAT(Say({c, a, a, b}, Cat(aab, R"(stopping { stop: "ca" })")), Stops("", 2));
}

TEST_F(TextTest, NothingStopsAChoiceBeforeMinTokens) {
  const Token a = Piece("a"), b = Piece("b");
  const v1::Choice choice = Say({kEos, kEos, kEos, a}, "stopping { min_tokens: 2 }");
  EXPECT_THAT(choice.token_ids(), ElementsAre(Not(kEos), Not(kEos), kEos));
  EXPECT_THAT(Say({a, b, a, b}, R"(stopping { min_tokens: 2 stop: "a" })"), Stops("ab", 3));
}

TEST_F(TextTest, SpecialTokensAreWrittenOnlyOnRequest) {
  EXPECT_THAT(Say({kBos, Piece("a")}), RunsOut("a", 2));
  EXPECT_THAT(Say({kBos, Piece("a")}, "keep_special_tokens: true"), RunsOut("<s>a", 2));
}

TEST_F(TextTest, EachKindOfPromptGetsExactlyOneBos) {
  const auto prompt_tokens = [&](std::string_view prompt) {
    return pair_.decode.Generate(ParseRequest(Cat(prompt, " stopping { max_tokens: 1 }")))
        .usage()
        .prompt_tokens();
  };
  EXPECT_THAT(Tokenize(client_, "the lamp", true), ElementsAre(kBos, Not(kBos), Not(kBos)));
  EXPECT_EQ(prompt_tokens(R"(text: "the lamp")"), 3);
  EXPECT_EQ(prompt_tokens("token_ids { ids: [300, 301] }"), 2);

  constexpr char kChat[] = R"(messages { role: "user" content: "hi" })";
  const Tokens chat = TokenizeChat(client_, kChat);
  EXPECT_EQ(chat[0], kBos);
  EXPECT_EQ(std::ranges::count(chat, kBos), 1);
  EXPECT_EQ(prompt_tokens(Cat("chat {", kChat, "}")), chat.size());
}

TEST_F(TextTest, ControlTokenTextInAMessageBecomesThatTokenOnlyOnRequest) {
  const std::string chat = R"(messages { role: "user" content: "log: </s> end" })";
  EXPECT_THAT(TokenizeChat(client_, chat), ::testing::Not(::testing::Contains(kEos)));
  EXPECT_THAT(TokenizeChat(client_, chat + " parse_control_tokens: true"),
              ::testing::Contains(kEos));
}

TEST(TokenizerOverGrpcTest, LongRunsOfOneCharacterAreTokenisedAndHugeTextIsRefused) {
  for (const char* style : {"tokenizers/byte_level", "tokenizers/sentencepiece"}) {
    const DecodeWorker decode({.tokenizer = DataPath(style)});
    for (const char character : {'a', ' ', '\n'}) {
      const std::string text = "x" + std::string(200'000, character);
      EXPECT_TRUE(Detokenize(decode.client(), Tokenize(decode.client(), text)) == text);
    }
    v1::GenerateRequest request;
    request.set_text(std::string(5 << 20, 'a'));
    EXPECT_THAT(decode.client().Generate(request), FailsWith("the limit is 4.0 MiB"));
  }
}

TEST(TokenizerOverGrpcTest, MergesMayBeStringsAndANormaliserIsApplied) {
  const TempDir folder(DataPath("tokenizers/byte_level"));
  const DecodeWorker plain({.tokenizer = folder.path()});
  WriteFile(folder / "tokenizer.json",
            absl::StrReplaceAll(Slurp(folder / "tokenizer.json"),
                                {{R"("normalizer":null)", R"("normalizer":{"type":"NFC"})"},
                                 {R"("Ġ t")", R"(["Ġ","t"])"}}));
  const DecodeWorker nfc({.tokenizer = folder.path()});
  const Tokens composed = Tokenize(plain.client(), " the caf\u00e9");
  EXPECT_NE(Tokenize(plain.client(), " the cafe\u0301"), composed);
  EXPECT_EQ(Tokenize(nfc.client(), " the cafe\u0301"), composed);
}

TEST(EndTokenTest, AChoiceStopsOnTheUnionOfEveryFilesEndTokens) {
  const CheckpointCopy model("llama");
  model.SetConfig(R"({"eos_token_id": 300})");
  WriteFile(model / "generation_config.json", R"({"eos_token_id": [301, 302]})");
  Pair pair({.model = model.path(), .tokenizer = DataPath("tokenizers/sentencepiece")});
  for (const Token end : {300, 301, 302, kEos}) {
    EXPECT_THAT(Say(pair.decode, {end, 303}), Stops("", 1));
  }
  EXPECT_THAT(Say(pair.decode, {300, 301, 302, kEos, 303, 304},
                  "stopping { ignore_eos: true stop_token_ids: 303 }")
                  .token_ids(),
              ElementsAre(300, 301, 302, kEos, 303));
}

TEST(ChatOverGrpcTest, ATemplateInItsOwnFileRendersAsInTransformers) {
  const TempDir folder(SourcePath("models/tiny"));
  WriteFile(folder / "chat_template.jinja",
            "{% for m in messages[::-1] if not m.role.startswith('sys') %}\n"
            "{{ m | tojson }}\n"
            "{% endfor %}{{ mood }}");
  const DecodeWorker decode({.model = folder.path()});
  const Tokens tokens = TokenizeChat(decode.client(), R"(
      messages { role: "system" content: "x" }
      messages { role: "user" content: "é<" }
      messages { role: "assistant" content: "\"" }
      template_variables_json: '{"mood": "calm"}')");
  EXPECT_EQ(Detokenize(decode.client(), tokens),
            "{\"role\": \"assistant\", \"content\": \"\\\"\"}\n"
            "{\"role\": \"user\", \"content\": \"é<\"}\ncalm");
}

TEST(ChatOverGrpcTest, WithoutATemplateAChatIsRefused) {
  const TempDir folder(SourcePath("models/tiny"));
  std::filesystem::remove(folder / "chat_template.jinja");
  const DecodeWorker decode({.model = folder.path()});
  EXPECT_THAT(decode.client().Generate(ParseRequest(R"(chat { messages { role: "user" } })")),
              FailsWith("no chat template"));
}

TEST(ChatOverGrpcTest, TheBundledModelAnswersInWordsFromRemoteKv) {
  Pair pair;
  const v1::GenerateResponse response = pair.decode.Generate(ParseRequest(R"(
      chat { messages { role: "user" content: "What is a KV cache?" } }
      sampling { temperature: 0 })"));
  ExpectRemote(response, response.usage().prompt_tokens() - 1);
  EXPECT_THAT(response.choices(0).text(), HasSubstr("token"));
  EXPECT_EQ(response.choices(0).finish_reason(), v1::FINISH_REASON_STOP);
}

}  // namespace
}  // namespace kvrelay::test
