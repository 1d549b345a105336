#include <random>

#include "tests/common/chat/chat_model.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

constexpr char kCallOfNow[] = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";

class EachFormatTest : public testing::TestWithParam<const char*> {
 protected:
  const OrderedJson& spec = ChatFixtures().at(GetParam());
  ChatModel model{spec};
  const ReplyPlan plan = model.format->PlanReply(model.options, {}, std::nullopt).value();
};

INSTANTIATE_TEST_SUITE_P(Formats, EachFormatTest,
                         testing::Values("hermes", "qwen_xml", "llama_json", "mistral",
                                         "mistral_args", "mistral_call_id", "granite", "gemma4",
                                         "harmony", "response_template"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(EachFormatTest, IsDetectedAndRendersAsInTransformers) {
  EXPECT_EQ(model.format->name(), GetParam());
  std::vector<ChatMessage> chat = {{"user", "Hi"}};
  EXPECT_EQ(model.format->Render(chat, model.options).value().text(), spec.at("prompt"));
  chat.push_back({"assistant", "Well, "});
  model.options.continue_final_message = true;
  EXPECT_EQ(model.format->Render(chat, model.options).value().text(), spec.at("continued"));
}

TEST_P(EachFormatTest, WhatTransformersRendersParsesBackWhereverItIsCut) {
  for (const OrderedJson& expected : spec.at("answers")) {
    const std::string text = expected.at("text");
    const std::vector<Token> tokens = model.EncodeFinely(text);
    for (size_t piece_size = 1; piece_size <= tokens.size(); ++piece_size) {
      const ChatMessage answer = model.Parse(*plan.syntax, tokens, piece_size);
      OrderedJson calls = OrderedJson::array();
      for (const ToolCall& call : answer.tool_calls) {
        calls.push_back({{"name", call.name}, {"arguments", OrderedJson::parse(call.arguments)}});
      }
      ASSERT_EQ(calls, expected.at("calls")) << text;
      ASSERT_EQ(answer.content, expected.at("content")) << text;
      ASSERT_EQ(answer.reasoning.value_or(""), expected.at("reasoning")) << text;
    }
  }
}

TEST_P(EachFormatTest, ACallThatIsCutOffComesBackAsContent) {
  const std::vector<ChatMessage> chat = {
      {.role = "assistant", .tool_calls = {{"abc123xyz", "note", R"({"text": "a b"})"}}}};
  const std::string prompt =
      model.format->Render(chat, {.add_generation_prompt = false}).value().text();
  std::vector<Token> tokens = model.EncodeFinely(prompt.substr(prompt.find(':') + 1));
  tokens.pop_back();  // The end of the turn.
  ASSERT_EQ(model.Parse(*plan.syntax, tokens).tool_calls.size(), 1);
  while (!tokens.empty()) {
    tokens.pop_back();
    const ChatMessage answer = model.Parse(*plan.syntax, tokens);
    ASSERT_TRUE(answer.tool_calls.empty());
    ASSERT_EQ(answer.content, model.tokenizer->Decode(tokens, /*skip_special_tokens=*/false));
  }
}

TEST_P(EachFormatTest, DamagedAnswersParseAlikeHoweverTheyAreCut) {
  std::mt19937 random(1);
  const OrderedJson& answers = spec.at("answers");
  for (int round = 0; round < 300; ++round) {
    std::vector<Token> tokens;
    for (int i = 0; i < 2; ++i) {
      const std::string text = answers[random() % answers.size()].at("text");
      for (const Token token : model.Encode(text)) tokens.push_back(token);
    }
    for (int i = random() % 4; i > 0; --i)
      tokens[random() % tokens.size()] = tokens[random() % tokens.size()];
    const ChatMessage answer = model.Parse(*plan.syntax, tokens);
    ASSERT_EQ(answer, model.Parse(*plan.syntax, tokens, 2 + random() % 40));
    for (const ToolCall& call : answer.tool_calls) {
      ASSERT_TRUE(call.name == "note" || call.name == "now");
      ASSERT_TRUE(Json::parse(call.arguments).is_object());
    }
  }
}

class HermesTest : public testing::Test {
 protected:
  ChatModel model{ChatFixtures().at("hermes")};
};

TEST_F(HermesTest, AnAddedTokenThatIsSpelledOutIsTextUnlessAGrammarMaySpellIt) {
  std::vector<Token> tokens = model.Encode("<");
  for (const Token token : model.Encode(kCallOfNow + 1)) tokens.push_back(token);
  const auto parse = [&] {
    return model.Parse(*model.format->PlanReply(model.options, {}, std::nullopt)->syntax, tokens);
  };
  EXPECT_EQ(parse().content, kCallOfNow);
  model.options.tool_choice.mode = ToolChoice::Mode::kRequired;
  EXPECT_EQ(parse().tool_calls.size(), 1);
}

TEST_F(HermesTest, UnknownToolsAndMalformedCallsAreContentAndSpareLaterCalls) {
  for (const std::string bad :
       {R"(<tool_call>{"name": "other", "arguments": {}}</tool_call>)",
        R"(<tool_call>{"name": "now", "arguments": [1]}</tool_call>)",
        R"(<tool_call>{"name": "now", "arguments": {</tool_call>)", "Write <tool_call> first."}) {
    const ChatMessage answer = model.Parse(bad + "\n" + kCallOfNow);
    EXPECT_EQ(answer.content, bad);
    EXPECT_EQ(answer.tool_calls.size(), 1);
  }
}

TEST_F(HermesTest, OnlyWhiteSpaceNextToMarkupIsDropped) {
  EXPECT_EQ(model.Parse(" a \n").content, " a \n");
  EXPECT_EQ(model.Parse(Cat("a\n", kCallOfNow, "\nb")).content, "a\nb");
}

TEST_F(HermesTest, CallsHaveDistinctIdsOfNineLettersAndDigits) {
  const std::vector<ToolCall> calls = model.Parse(Cat(kCallOfNow, kCallOfNow)).tool_calls;
  EXPECT_THAT(calls.at(0).id, testing::MatchesRegex("[A-Za-z0-9]{9}"));
  EXPECT_NE(calls.at(0).id, calls.at(1).id);
}

TEST_F(HermesTest, WithTheChoiceNoneACallIsText) {
  model.options.tool_choice.mode = ToolChoice::Mode::kNone;
  EXPECT_EQ(model.Parse(kCallOfNow).content, kCallOfNow);
}

TEST_F(HermesTest, APromptMayEndInsideReasoning) {
  EXPECT_EQ(model.Parse("a\n</think>\n\nb", "<think>\n"),
            (ChatMessage{.role = "assistant", .content = "b", .reasoning = "a"}));
  model.options.continue_final_message = true;
  EXPECT_EQ(model.Parse(" a</think>b", "<think>So").reasoning, " a");
  EXPECT_EQ(model.Parse(" a", "<think>x</think>So").content, " a");
  EXPECT_EQ(model.Parse(" a", "<think><|im_start|>So").content, " a");
}

TEST(EnforcedCallTest, ArgumentsArePassedOnAsTheyAreWritten) {
  ChatModel model(ChatFixtures().at("granite"));
  model.options.tool_choice.mode = ToolChoice::Mode::kRequired;
  const ChatMessage answer = model.Parse(
      R"(<|tool_call|>[{"name": "now", "arguments": {}}, {"name": "note", "arguments": {"data": {"a": "}é)");
  ASSERT_EQ(answer.tool_calls.size(), 2);
  EXPECT_EQ(answer.tool_calls[0].arguments, "{}");
  EXPECT_EQ(answer.tool_calls[1].name, "note");
  EXPECT_EQ(answer.tool_calls[1].arguments, R"({"data": {"a": "}é)");
  EXPECT_EQ(answer.content, "");
}

TEST(GraniteTest, ACallMayOpenWithTheMarkerThatGranite31Writes) {
  const ChatMessage answer = ChatModel(ChatFixtures().at("granite"))
                                 .Parse(R"(<tool_call>[{"arguments": {}, "name": "now"}])");
  EXPECT_EQ(answer.content, "");
  ASSERT_EQ(answer.tool_calls.size(), 1);
  EXPECT_EQ(answer.tool_calls[0].name, "now");
}

TEST(HarmonyTest, ACallMayNameItsToolAfterTheChannelAndFollowAPreamble) {
  const ChatMessage answer =
      ChatModel(ChatFixtures().at("harmony"))
          .Parse(
              "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
              "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}");
  EXPECT_EQ(answer.content, "Wait.");
  EXPECT_EQ(answer.tool_calls.size(), 1);
}

}  // namespace
}  // namespace kvrelay::test
