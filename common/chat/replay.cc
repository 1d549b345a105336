#include "common/chat/replay.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <xxhash.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/chat/syntax.h"
#include "common/text/template/tool_json.h"

namespace kvrelay::chat {
namespace {

using enum CallStep::Kind;

constexpr std::string_view kBeforeTools =
    "You can call functions to answer the user. If one of them can do what the user asks for, call "
    "it. If none can, or if you already have the result that you need, answer in plain words.\n\n"
    "You have access to the following tools:\n<tools>[";
constexpr std::string_view kAfterTools =
    "]</tools>\n\nTo call functions, reply in exactly this format, with no other text:\n"
    R"(<tool_call>[{"name": "function_name", "arguments": {"parameter": "value"}}]</tool_call>)";
// Without this, SmolLM2-1.7B answers a result by repeating its call.
constexpr std::string_view kAfterResults =
    "Use this to answer in plain words, or call another function if you need more.";

void AppendSourced(SourcedText& out, const SourcedText& text) {
  const std::string_view bytes = text.text();
  size_t offset = 0;
  for (const SourcedText::Span& span : text.spans()) {
    out.Append(bytes.substr(offset, span.begin - offset), Source::kTemplate);
    out.Append(bytes.substr(span.begin, span.end - span.begin), span.source);
    offset = span.end;
  }
  out.Append(bytes.substr(offset), Source::kTemplate);
}

SourcedText ContentOf(const ChatMessage& message) {
  SourcedText text;
  text.Append(message.parts.empty() ? message.content : absl::StrJoin(message.parts, "\n"),
              message.role == "assistant" ? Source::kAnswer : Source::kClient);
  return text;
}

// Writes the calls as the format's grammar has the model write them.
void WriteCalls(const CallFormat& format, std::span<const ToolCall> calls, SourcedText& out) {
  const bool is_list = BodyOf(format).kind == kJsonCallList;
  const size_t group_size = is_list ? calls.size() : 1;
  for (size_t first = 0; first < calls.size(); first += group_size) {
    if (first > 0) out.Append(format.separator, Source::kTemplate);
    for (const CallStep& step : format.patterns.front().steps) {
      if (step.kind < kJsonCall) {
        out.Append(step.text, Source::kTemplate);
        continue;
      }
      std::string json;
      for (const ToolCall& call : calls.subspan(first, group_size)) {
        json +=
            Cat(json.empty() ? "" : ", ", R"({"name": )", JsonString(call.name), ", \"", step.text,
                "\": ", Trimmed(call.arguments).empty() ? "{}" : call.arguments, "}");
      }
      out.Append(is_list ? Cat("[", json, "]") : json, Source::kClient);
    }
  }
}

void ReplaceForeignId(std::string& id) {
  if (id.size() == 9 && std::ranges::all_of(id, absl::ascii_isalnum)) return;
  id = MakeCallId(XXH3_64bits(id.data(), id.size()), 0);  // Every worker maps an id alike.
}

// Gives each call a message of its own, which its result follows.
std::vector<ChatMessage> WithOneCallEach(std::span<const ChatMessage> messages) {
  std::vector<ChatMessage> split;
  for (size_t i = 0; i < messages.size();) {
    ChatMessage message = messages[i++];
    if (message.tool_calls.size() < 2) {
      split.push_back(std::move(message));
      continue;
    }
    std::multimap<std::string, size_t> results;
    for (; i < messages.size() && messages[i].role == "tool"; ++i) {
      results.emplace(messages[i].tool_call_id.value_or(""), i);
    }
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      message.tool_calls = {call};
      split.push_back(std::exchange(message, {"assistant"}));
      const auto result = results.lower_bound(call.id);
      if (result == results.end() || result->first != call.id) continue;
      split.push_back(messages[result->second]);
      results.erase(result);
    }
    for (const auto& [id, index] : results) split.push_back(messages[index]);
  }
  return split;
}

// A conversation in which the content of some messages has been replaced.
struct Rewritten {
  // Returns the content of message `index`, for the caller to append a paragraph to.
  SourcedText& Extend(size_t index, std::string_view separator) {
    SourcedText& content = contents[index];
    if (content.text().empty()) content = ContentOf(messages[index]);
    if (!content.text().empty()) content.Append(separator, Source::kTemplate);
    messages[index].content_is_null = false;
    return content;
  }

  void Insert(size_t index, ChatMessage message) {
    messages.insert(messages.begin() + index, std::move(message));
    contents.emplace(contents.begin() + index);
  }

  std::vector<ChatMessage> messages;
  std::vector<SourcedText> contents;
};

Rewritten RewriteTurns(std::vector<ChatMessage> messages, const TemplateAbilities& abilities,
                       const CallFormat& format) {
  Rewritten chat;
  bool follows_result = false;
  const auto end_results = [&] {
    if (!follows_result) return;
    chat.Extend(chat.messages.size() - 1, "\n").Append(kAfterResults, Source::kTemplate);
  };
  for (ChatMessage& message : messages) {
    const bool is_result = message.role == "tool" && !abilities.shows_results;
    // Results and a question after them share one turn, since many templates make roles alternate.
    if (is_result || (follows_result && message.role == "user")) {
      if (!follows_result) chat.Insert(chat.messages.size(), {"user"});
      SourcedText& content = chat.Extend(chat.messages.size() - 1, "\n");
      if (is_result) content.Append("<tool_response>\n", Source::kTemplate);
      AppendSourced(content, ContentOf(message));
      if (is_result) content.Append("\n</tool_response>", Source::kTemplate);
    } else {
      end_results();
      std::vector<ToolCall> calls;
      const bool needs_null = abilities.calls_need_null_content && !message.tool_calls.empty();
      if (needs_null) message.content_is_null = message.content.empty() && message.parts.empty();
      if (!abilities.shows_calls || (needs_null && !message.content_is_null)) {
        calls.swap(message.tool_calls);
      }
      chat.Insert(chat.messages.size(), std::move(message));
      if (!calls.empty()) WriteCalls(format, calls, chat.Extend(chat.messages.size() - 1, "\n"));
    }
    follows_result = is_result;
  }
  end_results();
  return chat;
}

void DescribeTools(std::span<const Tool> tools, bool has_system_role, Rewritten& chat) {
  SourcedText text;
  text.Append(kBeforeTools, Source::kTemplate);
  for (const Tool& tool : tools) {
    if (&tool != tools.data()) text.Append(", ", Source::kTemplate);
    text.Append(ToolAsJson(tool), Source::kClient);
  }
  text.Append(kAfterTools, Source::kTemplate);
  if (has_system_role) {
    if (chat.messages.front().role != "system") chat.Insert(0, {"system"});
    AppendSourced(chat.Extend(0, "\n\n"), text);
    return;
  }
  size_t index =
      std::ranges::find(chat.messages, "user", &ChatMessage::role) - chat.messages.begin();
  if (index == chat.messages.size()) chat.Insert(index = 0, {"user"});
  text.Append("\n\n", Source::kTemplate);
  AppendSourced(text, chat.Extend(index, ""));
  chat.contents[index] = std::move(text);
}

}  // namespace

absl::StatusOr<SourcedText> RenderWithHelp(const ChatTemplate& chat_template,
                                           const TemplateAbilities& abilities,
                                           const CallFormat& format,
                                           std::span<const ChatMessage> messages,
                                           ChatOptions options) {
  std::vector<ChatMessage> turns = abilities.shows_calls && !abilities.shows_parallel_calls
                                       ? WithOneCallEach(messages)
                                       : std::vector(messages.begin(), messages.end());
  if (!abilities.takes_any_id) {
    for (ChatMessage& message : turns) {
      for (ToolCall& call : message.tool_calls) ReplaceForeignId(call.id);
      if (message.tool_call_id) ReplaceForeignId(*message.tool_call_id);
    }
  }
  const CallStep::Kind body = BodyOf(format).kind;
  const bool is_json = body == kJsonCall || body == kJsonCallList;
  Rewritten chat =
      RewriteTurns(std::move(turns), abilities, is_json ? format : GenericCallFormat());
  if (!abilities.shows_tools && !options.tools.empty() && !messages.empty()) {
    DescribeTools(std::exchange(options.tools, {}), abilities.has_system_role, chat);
  }
  return chat_template.Render(chat.messages, options, chat.contents);
}

}  // namespace kvrelay::chat
