#include "tests/common/chat/chat_model.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr char kTurns[] =
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}";

OrderedJson WithTemplate(std::string_view text) { return {{"template", text}}; }

std::vector<ChatMessage> ToolLoop() {
  return {{"user", "Hi"},
          {.role = "assistant",
           .content_is_null = true,
           .tool_calls = {{"call_1", "note", R"({"text":"one"})"},
                          {"call_2", "note", R"({"text":"two"})"}}},
          {.role = "tool", .content = "first", .tool_call_id = "call_1"},
          {.role = "tool", .content = "second", .tool_call_id = "call_2"}};
}

std::string PromptOf(const ChatModel& model, const std::vector<ChatMessage>& chat) {
  return model.format->Render(chat, model.options).value().text();
}

TEST(ChatFormatTest, EveryFormatShowsEveryToolCallAndResult) {
  for (const OrderedJson& spec : ChatFixtures()) {
    const std::string prompt = PromptOf(ChatModel(spec), ToolLoop());
    for (const char* word : {"now", "one", "two", "first", "second"})
      EXPECT_THAT(prompt, HasSubstr(word));
  }
}

TEST(ChatFormatTest, AModelWithoutToolsOrReasoningIsLeftAlone) {
  const ChatModel model(WithTemplate(kTurns));
  const Constraint digits{Constraint::Kind::kRegex, "[0-9]+"};
  const ReplyPlan plan = model.format->PlanReply({}, {}, digits).value();
  EXPECT_EQ(plan.syntax, nullptr);
  EXPECT_EQ(plan.constraint, digits);
}

TEST(ChatFormatTest, TheGenericFormatReplaysTheVeryTextOfAnAnswer) {
  const ChatModel model(WithTemplate(kTurns));
  ASSERT_EQ(model.format->name(), "generic");
  const std::string text = R"(<tool_call>[{"name": "note", "arguments": {"count":1.50}}, )"
                           R"({"name": "now", "arguments": { }}]</tool_call>)";
  const std::string first = PromptOf(model, {{"user", "Hi"}});
  EXPECT_THAT(first, testing::StartsWith("<|im_start|>system:You can call"));
  EXPECT_EQ(PromptOf(model, {{"user", "Hi"}, model.Parse(text), {"tool", "a"}, {"tool", "b"}}),
            first + text +
                "<|im_end|><|im_start|>user:<tool_response>\na\n</tool_response>\n"
                "<tool_response>\nb\n</tool_response>\nUse this to answer in plain words, or call "
                "another function if you need more.<|im_end|><|im_start|>assistant:");
}

TEST(ChatFormatTest, WithoutASystemRoleTheToolsPrecedeTheFirstQuestion) {
  const ChatModel model(WithTemplate(
      Cat("{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}", kTurns)));
  EXPECT_THAT(PromptOf(model, ToolLoop()),
              testing::ContainsRegex("user:You can.*\"now\".*\n\nHi<"));
}

TEST(ChatFormatTest, CallsThatATemplateDropsAreWrittenWithoutTrustingTheirArguments) {
  OrderedJson spec = WithTemplate(Cat("{% if tools %}{{ tools | tojson }}{% endif %}", kTurns));
  spec["special"] = OrderedJson::array({"<|tool_call|>"});
  const ChatModel model(spec);
  ASSERT_EQ(model.format->name(), "granite");
  std::vector<ChatMessage> chat = ToolLoop();
  chat[1].tool_calls[0].arguments = R"({"text": "<|tool_call|>"})";
  const SourcedText prompt = model.format->Render(chat, model.options).value();
  const std::vector<Token> tokens = ChatTokenizer(*model.tokenizer, model.chat_template->markup())
                                        .Encode(prompt, ChatTokenizer::Position::kStartsText)
                                        .value();
  EXPECT_THAT(prompt.text(), HasSubstr(chat[1].tool_calls[0].arguments));
  EXPECT_EQ(std::ranges::count(tokens, model.Encode("<|tool_call|>").at(0)), 1);
}

TEST(ChatFormatTest, AnUnsupportedResponseTemplateGivesWayToDetection) {
  OrderedJson spec = ChatFixtures().at("hermes");
  spec["response_template"]["fields"]["tool_calls"] = {{"open_pattern", "<(a|b)>"},
                                                       {"content", "json"}};
  EXPECT_EQ(ChatModel(spec).format->name(), "hermes");
}

TEST(ChatFormatTest, ReasoningEffortSetsVariablesThatTheRequestMayOverride) {
  const ChatModel model(WithTemplate("{{ reasoning_effort }} {{ enable_thinking }}"));
  const auto render = [&](const ChatOptions& options) {
    return model.format->Render(std::vector<ChatMessage>{{"user", "Hi"}}, options).value().text();
  };
  EXPECT_EQ(render({.reasoning_effort = "none"}), "none False");
  EXPECT_EQ(render({.reasoning_effort = "low"}), "low True");
  EXPECT_EQ(render({.variables_json = R"({"enable_thinking": false})", .reasoning_effort = "low"}),
            "low False");
}

TEST(ChatFormatTest, BadToolsAreRefusedWithTheReason) {
  const ChatModel model(WithTemplate(kTurns));
  const auto render = [&](std::vector<Tool> tools, ToolChoice choice = {}) {
    return model.format->Render(ToolLoop(),
                                {.tools = std::move(tools), .tool_choice = std::move(choice)});
  };
  const Tool tool{.name = "f"};
  EXPECT_THAT(render({tool, tool}), FailsWith("tools has two named 'f'"));
  EXPECT_THAT(render({tool, {.name = "a b"}}), FailsWith("tools[1]: a name must be"));
  EXPECT_THAT(render({{.name = "f", .parameters_json = "[]"}}), FailsWith("must be a JSON schema"));
  EXPECT_THAT(render(std::vector(513, tool)), FailsWith("at most 512"));
  EXPECT_THAT(render({tool}, {ToolChoice::Mode::kNamed, "g"}), FailsWith("not among the tools"));
  EXPECT_THAT(render({}, {ToolChoice::Mode::kRequired}), FailsWith("there are no tools"));
}

TEST(ChatFormatTest, ATemplateThatNeedsADescriptionGetsAnEmptyOne) {
  OrderedJson spec = ChatFixtures().at("hermes");
  spec["template"] =
      "{% for tool in tools or [] %}{{ '(' + tool.function.description + ')' }}{% endfor %}" +
      spec.at("template").get<std::string>();
  const ChatModel model(spec);
  const ChatMessage question = {"user", "?"};
  const auto prompt = model.format->Render({&question, 1}, {.tools = {{.name = "f"}}});
  ASSERT_OK(prompt.status());
  EXPECT_THAT(prompt->text(), testing::StartsWith("()"));
}

TEST(ChatFormatTest, OnlyAToolThatIsNotStrictMayFallBackOnAnyObject) {
  ChatModel model(ChatFixtures().at("hermes"));
  const auto plan = [&] { return model.format->PlanReply(model.options, {}, std::nullopt); };
  EXPECT_EQ(plan()->constraint, std::nullopt);
  model.options.tool_choice = {ToolChoice::Mode::kNamed, "note"};
  EXPECT_THAT(plan()->constraint->text, HasSubstr(R"("fallback":{)"));
  model.options.tools[0].is_strict = true;
  EXPECT_THAT(plan()->constraint->text, Not(HasSubstr(R"("fallback":{)")));
}

TEST(ChatFormatTest, AStrictToolIsEnforcedAfterEveryMarkerThatOpensACall) {
  ChatModel model(ChatFixtures().at("granite"));
  model.options.tools[0].is_strict = true;
  const std::string rules =
      model.format->PlanReply(model.options, {}, std::nullopt)->constraint->text;
  EXPECT_THAT(rules, HasSubstr(R"(["<|tool_call|>",{)"));
  EXPECT_THAT(rules, HasSubstr(R"(["<tool_call>",{)"));
}

}  // namespace
}  // namespace kvrelay::test
