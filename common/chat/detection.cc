#include "common/chat/detection.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/chat/response_template.h"
#include "common/chat/syntax.h"

namespace kvrelay::chat {
namespace {

bool Mentions(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// Renders short chats, whose words no template would write by itself.
class Prober {
 public:
  Prober(const Tokenizer& tokenizer, const ChatTemplate& chat_template)
      : tokenizer_(tokenizer), template_(chat_template) {}

  TemplateAbilities FindAbilities(bool has_tools) const {
    TemplateAbilities abilities;
    const auto shows = [&](std::vector<ChatMessage> messages, std::string_view word) {
      for (ChatMessage& message : messages) {
        message.content_is_null = abilities.calls_need_null_content && !message.tool_calls.empty();
      }
      const ChatOptions options{.tools = has_tools ? std::vector{tool_} : std::vector<Tool>()};
      return Mentions(template_.Render(messages, options).value_or(SourcedText()).text(), word);
    };
    const ToolCall second{"probe0002", tool_.name, R"({"city": "Zqsecond", "days": 1})"};
    const ToolCall foreign{"call_of_another_server", tool_.name, call_.arguments};
    const std::vector<ChatMessage> loop = {question_, Asking({call_}), ResultOf(call_)};
    abilities.has_system_role = shows({{"system", "Zqsystem"}, question_}, "Zqsystem");
    abilities.shows_tools = has_tools && shows({question_}, tool_.name);
    // If a call with empty content is left out, the probes from here on have null content.
    abilities.calls_need_null_content = !shows(loop, "Zqcity");
    abilities.shows_calls = shows(loop, "Zqcity");
    abilities.calls_need_null_content &= abilities.shows_calls;
    if (!abilities.shows_calls) {
      // A template that knows no tools may print any role, but its model has never seen this one.
      abilities.shows_results = abilities.shows_tools && shows(loop, "Zqresult");
      return abilities;
    }
    abilities.shows_results = shows(loop, "Zqresult");
    abilities.shows_parallel_calls =
        shows({question_, Asking({call_, second}), ResultOf(call_), ResultOf(second)}, "Zqsecond");
    abilities.takes_any_id = shows({question_, Asking({foreign}), ResultOf(foreign)}, "Zqcity");
    return abilities;
  }

  // Whether a call that is rendered for this model parses back in `format`.
  bool Confirms(const CallFormat& format, const Detected& detected) const {
    const ChatOptions options{.add_generation_prompt = false, .tools = {tool_}};
    const auto render = [&](const ChatMessage& answer) {
      return RenderWithHelp(template_, detected.with_tools, format, std::vector{question_, answer},
                            options)
          .value_or(SourcedText())
          .text();
    };
    // The answer begins where a chat with a call parts from one with text, but not inside a tag.
    const std::string text = render(Asking({call_}));
    size_t begin =
        std::ranges::mismatch(text, render({"assistant", "Zqanswer"})).in1 - text.begin();
    const size_t bracket = text.substr(0, begin).find_last_of("<>");
    if (bracket != text.npos && text[bracket] == '<') begin = bracket;

    AnswerSyntax syntax;
    syntax.reasoning = syntax.markers.Add(tokenizer_, detected.reasoning);
    syntax.calls = syntax.markers.Add(tokenizer_, format);
    syntax.tools[tool_.name] = ParameterTypesOf(tool_);
    const std::unique_ptr<ReplyParser> parser = syntax.NewParser(0);
    ReplyDelta reply;
    for (const Token token : tokenizer_.Encode(text.substr(begin), /*add_special_tokens=*/false)
                                 .value_or(std::vector<Token>())) {
      parser->Push(token, tokenizer_.BytesOf(token), reply);
      if (!reply.calls.empty()) break;
    }
    return reply.calls.size() == 1 && Trimmed(reply.content).empty() &&
           *ParseJson(reply.calls.front().arguments) == *ParseJson(call_.arguments);
  }

  // For a template that cannot show a call: whether the model is meant to write `format`.
  bool Suggests(const CallFormat& format) const {
    const CallStep& first = format.patterns.front().steps.front();
    if (first.kind != CallStep::Kind::kLiteral) return false;
    const std::string prompt =
        template_.Render({&question_, 1}, {.tools = {tool_}}).value_or(SourcedText()).text();
    const auto tokens =
        tokenizer_.Encode(first.text, /*add_special_tokens=*/false).value_or(std::vector<Token>());
    return Mentions(prompt, first.text) || (format.name == "granite" && tokens.size() == 1 &&
                                            !tokenizer_.AddedSpellingOf(tokens[0]).empty());
  }

 private:
  static ChatMessage Asking(std::vector<ToolCall> calls) {
    return {.role = "assistant", .tool_calls = std::move(calls)};
  }
  static ChatMessage ResultOf(const ToolCall& call) {
    return {.role = "tool", .content = "Zqresult", .name = call.name, .tool_call_id = call.id};
  }

  const Tokenizer& tokenizer_;
  const ChatTemplate& template_;
  const ChatMessage question_{"user", "Zqquestion"};
  const Tool tool_{
      "zq_forecast", "A forecast.",
      R"({"type": "object", "properties": {"city": {"type": "string", "description": "Where."},)"
      R"( "days": {"type": "integer", "description": "How long."}}, "required": ["city"]})"};
  const ToolCall call_{"probe0001", tool_.name, R"({"city": "Zqcity", "days": 2})"};
};

ReasoningFormat FindReasoning(const ChatMarkup& markup) {
  for (const ReasoningFormat& format : KnownReasoningFormats()) {
    for (const std::string& literal : markup.literals) {
      // The marker that closes a channel also closes turns, in models that have no channels too.
      if (Mentions(literal, format.open) ||
          (format.next_message.empty() && Mentions(literal, format.close))) {
        return format;
      }
    }
  }
  return {};
}

}  // namespace

Detected DetectFormats(const ModelFiles& files, const Tokenizer& tokenizer,
                       const ChatTemplate& chat_template) {
  absl::StatusOr<DeclaredFormats> declared = ReadResponseTemplate(files);
  if (!declared.ok()) {
    LogWarning("the model's response_template is not used: ", declared.status().message());
    declared = DeclaredFormats();
  }
  const Prober prober(tokenizer, chat_template);
  Detected detected{
      GenericCallFormat(), declared->reasoning.value_or(FindReasoning(chat_template.markup())),
      prober.FindAbilities(/*has_tools=*/true), prober.FindAbilities(/*has_tools=*/false)};
  if (!detected.with_tools.shows_calls)
    detected.without_tools.shows_results = detected.with_tools.shows_results;

  const auto adopt = [&](const CallFormat& format) {
    const TemplateAbilities& abilities = detected.with_tools;
    const bool fits = abilities.shows_tools && (abilities.shows_calls || prober.Suggests(format)) &&
                      prober.Confirms(format, detected);
    if (fits) detected.calls = format;
    return fits;
  };
  if (declared->calls) {
    if (adopt(*declared->calls)) return detected;
    LogWarning(
        "the tool_calls of the model's response_template are not used: they do not parse a "
        "call that its chat template has rendered");
  }
  for (const CallFormat& format : KnownCallFormats()) {
    if (adopt(format)) return detected;
  }
  if (detected.with_tools.shows_tools) {
    LogInfo("the chat template writes tool calls in no known format, so the generic one is used");
  }
  return detected;
}

}  // namespace kvrelay::chat
