#include "decode_service/sessions/transcript.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// The functions that read JSON throw if a member is missing or of the wrong type.

absl::StatusOr<int> ReadTokenIndex(const Json& value, const char* name) {
  const double index = value.get<double>();
  if (index >= 0 && index <= kMaxPosition) return static_cast<int>(index);
  return InvalidArgument("a chat's ", name, " must be from 0 to ", kMaxPosition);
}

ChatMessage MessageFromJson(const Json& object) {
  ChatMessage message{object.at("role").get<std::string>()};
  const Json& content = object.at("content");
  message.content_is_null = content.is_null();
  if (content.is_array()) {
    content.get_to(message.parts);
  } else if (!content.is_null()) {
    content.get_to(message.content);
  }
  const auto read = [&](const char* key, std::optional<std::string>& text) {
    if (const Json* value = FindMember(object, key)) text = value->get<std::string>();
  };
  read("name", message.name);
  read("reasoning", message.reasoning);
  read("tool_call_id", message.tool_call_id);
  if (const Json* calls = FindMember(object, "tool_calls")) {
    for (const Json& call : calls->get_ref<const Json::array_t&>()) {
      const Json& function = call.at("function");
      message.tool_calls.push_back({call.at("id").get<std::string>(),
                                    function.at("name").get<std::string>(),
                                    function.at("arguments").get<std::string>()});
    }
  }
  return message;
}

Json MessageToJson(const ChatMessage& message) {
  Json object = {{"role", message.role}, {"content", message.content}};
  if (message.content_is_null) object["content"] = nullptr;
  if (!message.parts.empty()) object["content"] = message.parts;
  if (message.name) object["name"] = *message.name;
  if (message.reasoning) object["reasoning"] = *message.reasoning;
  if (message.tool_call_id) object["tool_call_id"] = *message.tool_call_id;
  for (const ToolCall& call : message.tool_calls) {
    const Json function = {{"name", call.name}, {"arguments", call.arguments}};
    object["tool_calls"].push_back({{"id", call.id}, {"function", function}});
  }
  return object;
}

absl::Status ReadMessage(const Json& message, Transcript& transcript) {
  KVRELAY_ASSIGN_OR_RETURN(const int first_token,
                           ReadTokenIndex(message.value("first_token", 0.0), "first_token"));
  std::optional<SlotRange> content;
  if (const Json* range = FindMember(message, "content_tokens")) {
    KVRELAY_ASSIGN_OR_RETURN(const int begin, ReadTokenIndex(range->at(0), "content_tokens"));
    KVRELAY_ASSIGN_OR_RETURN(const int end, ReadTokenIndex(range->at(1), "content_tokens"));
    if (begin > end) return InvalidArgument("a chat's content_tokens must be [begin, end]");
    content = {begin, end};
  }
  transcript.Add(MessageFromJson(message), first_token, content);
  return absl::OkStatus();
}

absl::StatusOr<Transcript> ReadTranscript(const Json& object) {
  Transcript transcript{.spells_tokens = object.value("spells_tokens", false),
                        .awaits_answer = object.value("awaits_answer", false),
                        .parse_control_tokens = object.value("parse_control_tokens", false),
                        .tools_digest = object.value("tools_digest", "")};
  if (const Json* start = FindMember(object, "framing_start")) {
    KVRELAY_ASSIGN_OR_RETURN(transcript.framing_start, ReadTokenIndex(*start, "framing_start"));
  }
  for (const Json& message : object.at("messages")) {
    KVRELAY_RETURN_IF_ERROR(ReadMessage(message, transcript));
  }
  return transcript;
}

// Two contents may share the token on their border, and no more. Otherwise a cut, which reads the
// tokens of each message, could cost far more than the session is long.
absl::Status CheckContentsAreApart(const Transcript& transcript) {
  std::vector<SlotRange> ranges;
  for (const Transcript::Message& message : transcript.messages) {
    if (message.content && message.content->size() > 1) ranges.push_back(*message.content);
  }
  std::ranges::sort(ranges, {}, &SlotRange::begin);
  const auto overlap = [](SlotRange first, SlotRange next) { return next.begin < first.end - 1; };
  if (std::ranges::adjacent_find(ranges, overlap) == ranges.end()) return absl::OkStatus();
  return InvalidArgument("the content_tokens of two messages of a chat overlap");
}

}  // namespace

std::string ContentAsText(const ChatMessage& message) {
  return message.parts.empty() ? message.content : absl::StrJoin(message.parts, "\n");
}

void Transcript::Add(ChatMessage message, int first_token,
                     std::optional<SlotRange> content_tokens) {
  messages.push_back(
      {std::make_shared<ChatMessage>(std::move(message)), first_token, content_tokens});
}

std::string Transcript::ToJson() const {
  if (messages.empty() && !framing_start) return "";
  Json object = {{"spells_tokens", spells_tokens}, {"messages", Json::array()}};
  for (const auto& [text, first_token, content] : messages) {
    Json message = MessageToJson(*text);
    message["first_token"] = first_token;
    if (content) message["content_tokens"] = {content->begin, content->end};
    object["messages"].push_back(std::move(message));
  }
  if (framing_start) object["framing_start"] = *framing_start;
  if (awaits_answer) object["awaits_answer"] = true;
  if (parse_control_tokens) object["parse_control_tokens"] = true;
  if (!tools_digest.empty()) object["tools_digest"] = tools_digest;
  return object.dump();
}

absl::StatusOr<Transcript> Transcript::FromJson(std::string_view text) {
  if (text.empty()) return Transcript{.spells_tokens = false};
  KVRELAY_ASSIGN_OR_RETURN(const Json object, ParseJson(text));
  try {
    KVRELAY_ASSIGN_OR_RETURN(Transcript transcript, ReadTranscript(object));
    if (transcript.messages.size() > kMaxMessages) {
      return InvalidArgument("a chat has ", transcript.messages.size(),
                             " messages, and the limit is ", kMaxMessages);
    }
    KVRELAY_RETURN_IF_ERROR(CheckContentsAreApart(transcript));
    return transcript;
  } catch (const Json::exception& error) {
    return InvalidArgument("a chat needs messages, each with a role and a content: ", error.what());
  }
}

}  // namespace kvrelay
