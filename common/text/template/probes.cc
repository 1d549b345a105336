#include "common/text/template/probes.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace kvrelay::jinja {
namespace {

// Some templates insist on the id of a tool's result, and on its length.
ChatMessage Message(std::string role, std::string content, std::vector<std::string> parts = {}) {
  ChatMessage message{std::move(role), std::move(content), std::move(parts)};
  if (message.role == "tool") message.tool_call_id = "123456789";
  return message;
}

// The shortest chat that can hold `message`.
std::vector<ChatMessage> ChatAround(const ChatMessage& message) {
  const ChatMessage question = Message("user", "a");
  if (message.role == "system") return {message, question};
  if (message.role == "user") return {message};
  if (message.role == "assistant") return {question, message};
  return {question, Message("assistant", "b"), message};
}

bool Contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

}  // namespace

ContentSupportByRole ProbeContentSupport(RenderProbe render) {
  // Printing the list, or its JSON, would double these backslashes.
  const std::vector<std::string> parts = {R"(first\part)", R"(second\part)"};
  const std::string text = "wholecontent";
  ContentSupportByRole support;
  // In this order, the other messages of each chat already have a form that the template takes.
  for (const char* role : {"user", "system", "assistant", "tool"}) {
    support[role] = ContentSupport::kTextOrParts;
    const std::string with_parts = render(ChatAround(Message(role, "", parts)), support);
    if (!Contains(with_parts, parts[0]) || !Contains(with_parts, parts[1])) {
      support[role] = ContentSupport::kText;
    } else if (!Contains(render(ChatAround(Message(role, text)), support), text)) {
      support[role] = ContentSupport::kParts;
    }
  }
  return support;
}

std::vector<std::string> ProbeTurnBreaks(RenderProbe render, const ContentSupportByRole& support) {
  const std::string answer = "earlieranswer";
  const std::string next = "nextmessage";
  std::vector<std::string> breaks;
  for (const char* role : {"user", "system", "tool"}) {
    const ChatMessage chat[] = {Message("user", "a"), Message("assistant", answer),
                                Message(role, next)};
    const std::string text = render(chat, support);
    const size_t begin = text.find(answer);
    const size_t end = text.find(next, begin);
    if (end != text.npos)
      breaks.push_back(text.substr(begin + answer.size(), end - begin - answer.size()));
  }
  // Many templates take a system message only at the start. Their own instructions may follow its
  // first line, and may mention markers such as <think>.
  const std::string text = render(ChatAround(Message("system", next)), support);
  if (const size_t end = text.find(next); end != text.npos) {
    breaks.push_back(text.substr(0, std::min(end, text.find('\n'))));
  }
  return breaks;
}

}  // namespace kvrelay::jinja
