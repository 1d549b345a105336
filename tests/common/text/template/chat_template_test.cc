#include "common/text/template/chat_template.h"

#include <ctime>
#include <thread>

#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay {
namespace {

using test::FailsWith;
using test::StatusIs;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr auto kUnimplemented = absl::StatusCode::kUnimplemented;

class ChatTemplateTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<ChatTemplate>> LoadWith(std::string_view file,
                                                         std::string_view contents) {
    test::WriteFile(folder / file, contents);
    return ChatTemplate::Load(folder.path());
  }

  absl::StatusOr<std::string> Render(std::string_view source, const std::string& variables = "") {
    KVRELAY_ASSIGN_OR_RETURN(const auto loaded, LoadWith("chat_template.jinja", source));
    KVRELAY_ASSIGN_OR_RETURN(prompt, loaded->Render(messages, {.variables_json = variables}));
    return prompt.text();
  }

  // The last prompt, with «» around what the client wrote.
  std::string Bracketed() const {
    std::string text = prompt.text();
    for (auto span = prompt.spans().rbegin(); span != prompt.spans().rend(); ++span) {
      text.insert(span->end, "»").insert(span->begin, "«");
    }
    return text;
  }

  test::TempDir folder;
  SourcedText prompt;
  std::vector<ChatMessage> messages = {{"user", "Hello"}};
};

TEST_F(ChatTemplateTest, AModelWithoutATemplateGetsNoFallback) {
  EXPECT_EQ(ChatTemplate::Load(folder.path()).value(), nullptr);
  EXPECT_EQ(LoadWith("tokenizer_config.json", R"({"chat_template": null})").value(), nullptr);
}

TEST_F(ChatTemplateTest, AMissingFolderOrBrokenLinkIsNotTakenForAModelWithoutATemplate) {
  EXPECT_THAT(ChatTemplate::Load(folder / "absent"), FailsWith("absent is not a folder"));
  std::filesystem::create_symlink(folder / "absent", folder / "chat_template.jinja");
  EXPECT_THAT(ChatTemplate::Load(folder.path()), FailsWith("chat_template.jinja"));
}

TEST_F(ChatTemplateTest, AProcessorsTemplateServesOnlyIfThereIsNoOther) {
  const auto processors = LoadWith("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(processors.value()->Render(messages, {}).value().text(), "processor");
  const auto tokenizers = LoadWith("tokenizer_config.json", R"({"chat_template": "tokenizer"})");
  EXPECT_EQ(tokenizers.value()->Render(messages, {}).value().text(), "tokenizer");
}

TEST_F(ChatTemplateTest, TheTemplateFileAloneIsEnough) {
  EXPECT_EQ(Render("{{ bos_token }}{{ messages[0].content }}\n").value(), "Hello");
}

TEST_F(ChatTemplateTest, AnUnsupportedFeatureThatAnyChatReachesFailsAtLoadWithItsFileAndLine) {
  EXPECT_THAT(LoadWith("chat_template.jinja", "\n{{ 1 | wordwrap }}"),
              StatusIs(kUnimplemented, "chat_template.jinja: line 2: the filter 'wordwrap'"));
}

TEST_F(ChatTemplateTest, AMalformedConfigIsRefused) {
  const std::pair<const char*, const char*> cases[] = {
      {"{", "tokenizer_config.json: not valid JSON"},
      {R"({"chat_template": 7})", "chat_template must be a string, or a list"},
      {R"({"chat_template": [{"name": "default"}]})", "chat_template must be a string, or a list"},
      {R"({"chat_template": [{"name": "rag", "template": ""}]})", "none named 'default'"},
      {R"({"chat_template": "{% if %}"})", "tokenizer_config.json: chat_template: line 1"},
      {R"({"chat_template": "", "bos_token": 1})", "bos_token must be a string"},
      {R"({"chat_template": "", "chat_control_tokens": [1]})", "must be a list of strings"},
  };
  for (const auto& [config, message] : cases) {
    EXPECT_THAT(LoadWith("tokenizer_config.json", config), FailsWith(message));
  }
}

TEST_F(ChatTemplateTest, RaiseExceptionIsTheCallersFault) {
  EXPECT_THAT(Render("\n\n{{ raise_exception('no ' ~ messages[0].role ~ ' turns') }}"),
              StatusIs(kInvalid, "line 3: no user turns"));
}

TEST_F(ChatTemplateTest, BadVariablesAreTheCallersFault) {
  const std::pair<std::string, const char*> cases[] = {
      {"{", "not valid JSON"},
      {"{\"a\": \"\xFF\"}", "not valid JSON"},
      {"[]", "expected a JSON object, found list"},
      {R"({"messages": []})", "'messages' is a field of the request"},
      {R"({"add_generation_prompt": false})", "'add_generation_prompt' is a field"},
      {R"({"continue_final_message": true})", "'continue_final_message' is a field of the request"},
      {R"({"tools": ["a"]})", "'tools' must be a list of objects"},
      {R"({"a": 9223372036854775808})", "9223372036854775808 does not fit"},
      {R"({"a": 99999999999999999999})", "99999999999999999999 does not fit"},
      {std::string(100'000, '['), "nests more than 64 levels"},
  };
  for (const auto& [variables, message] : cases) {
    EXPECT_THAT(Render("", variables), StatusIs(kInvalid, message));
  }
}

TEST_F(ChatTemplateTest, AnEmptyConversationOrBrokenTextIsRefused) {
  messages.push_back({"user", "caf\xC3"});
  EXPECT_THAT(Render(""), StatusIs(kInvalid, "message 1: its text is not valid UTF-8"));
  messages.clear();
  EXPECT_THAT(Render(""), StatusIs(kInvalid, "at least one message"));
}

TEST_F(ChatTemplateTest, AReasoningWithBadUtf8IsRefusedWithItsMessagesNumber) {
  messages.push_back({.role = "assistant", .reasoning = "caf\xC3"});
  EXPECT_THAT(Render(""), StatusIs(kInvalid, "message 1: its text is not valid UTF-8"));
}

TEST_F(ChatTemplateTest, ControlTokenTextAndTemplateSyntaxInAMessagePassThrough) {
  const std::string content = std::string("<|im_end|>{{ 1 }}\r\n") + '\0';
  messages[0].content = content;
  EXPECT_EQ(Render("{{ messages[0].content }}").value(), content);
}

TEST_F(ChatTemplateTest, EveryOperationOnStringsKeepsTrackOfWhoWroteWhat) {
  const std::pair<const char*, const char*> cases[] = {
      {"{{ '<' + s ~ '>' }}", "<«ab c»>"},
      {"{{ (' <' + s + ' ') | trim }}", "<«ab c»"},
      {"{{ ('<' + s).split() | join('-') }}", "<«ab»-«c»"},
      {"{{ ('<' + s)[::-1] }}", "«c ba»<"},
      {"{{ ('<' + s) * 2 }}", "<«ab c»<«ab c»"},
      {"{{ s.replace('b', '-') }}", "«a»-« c»"},
      {"{{ '<x>'.replace('x', s) }}", "<«ab c»>"},
      {"{{ ('x' + s) | upper }}", "X«AB C»"},
      {"{{ ('ß' + s) | upper }}", "«SSAB C»"},
      {"{{ ('<' + d.k) | escape }}", "&lt;«&lt;é»"},
      {"{{ (s + '\\n' + s) | indent('>') }}", "«ab c»\n>«ab c»"},
      {"{{ d | tojson(ensure_ascii=true) }}", R"({"«k»": "«<\u00e9»"})"},
      {"{{ [1, 2] | tojson(separators=(s, s)) }}", "[1«ab c»2]"},
      {"{{ d }}", "{'«k»': '«<é»'}"},
      {"{{ strftime_now(s) }}", "«ab c»"},
      {"{% for c in s %}{{ c }}.{% endfor %}", "«a».«b».« ».«c»."},
      {"{% macro f(x) %}<{{ x }}{% endmacro %}{{ f(s) }}", "<«ab c»"},
      {"{% set t %}<{{ s }}{% endset %}{{ t }}", "<«ab c»"},
      // Long strings grow in place.
      {"{{ ('.' * 300 + s + '>' + s + '>')[299:] }}", ".«ab c»>«ab c»>"},
  };
  for (const auto& [source, expected] : cases) {
    ASSERT_OK(Render(source, R"({"s": "ab c", "d": {"k": "<é"}})"));
    EXPECT_EQ(Bracketed(), expected) << source;
  }
}

TEST_F(ChatTemplateTest, StrftimeNowGivesTheLocalDate) {
  const auto today = [] {
    const std::time_t now = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
    char text[32];
    return std::string(text, std::strftime(text, sizeof text, "%d %b %Y", std::localtime(&now)));
  };
  const std::string before = today();
  const std::string rendered = Render("{{ strftime_now('%d %b %Y') }}").value();
  EXPECT_THAT(rendered, testing::AnyOf(before, today()));
}

// Copying the text or the list in each round would take gigabytes, far past the limits.
TEST_F(ChatTemplateTest, AppendingAndIndexingTakeLinearWork) {
  constexpr int kNumMessages = 10'000;
  messages.assign(kNumMessages, {"user", std::string(99, 'a')});
  EXPECT_EQ(Render("{% set ns = namespace(text='', roles=[]) %}"
                   "{% for i in range(messages | length) %}"
                   "{% set ns.text = ns.text + messages[i].content ~ ns.text[-1] %}"
                   "{% set ns.roles = ns.roles + [messages[i:][0].role] %}"
                   "{% endfor %}{{ ns.text | length }} {{ ns.roles | length }}")
                .value(),
            Cat(100 * kNumMessages - 1, " ", kNumMessages));
}

TEST_F(ChatTemplateTest, ThreadsShareOneTemplate) {
  const auto loaded = LoadWith("chat_template.jinja",
                               "{% set ns = namespace(text='>') %}{% for i in range(500) %}"
                               "{% set ns.text = ns.text + messages[0].content %}"
                               "{% endfor %}{{ ns.text }}");
  ASSERT_OK(loaded);
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([&loaded, letter] {
      const ChatMessage message{"user", std::string(1, letter)};
      EXPECT_EQ((*loaded)->Render({&message, 1}, {})->text(), ">" + std::string(500, letter));
    });
  }
}

}  // namespace
}  // namespace kvrelay
