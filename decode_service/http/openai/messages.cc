#include "decode_service/http/openai/messages.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace kvrelay::http::openai {
namespace {

std::vector<std::string> ReadParts(const OrderedJson& content, std::string_view prefix,
                                   Fields& message) {
  std::vector<std::string> parts;
  for (const OrderedJson& object : content) {
    const std::string name = Cat("content[", parts.size(), "]");
    Fields part(object, Cat(prefix, name, "."), &message);
    const std::optional<std::string> type = part.Text("type");
    std::optional<std::string> text;
    if (type == "text" || type == "refusal") text = part.Text(type->c_str());
    if (!text) {
      message.Fail(name, R"(is not supported: a part must be {"type": "text", "text": "..."})");
      break;
    }
    message.Update(part.Finish());
    parts.push_back(*std::move(text));
  }
  return parts;
}

void ReadContent(Fields& fields, std::string_view prefix, ChatMessage& message) {
  const OrderedJson* content = fields.Take("content");
  if (!content) {
    message.content_is_null = true;
    if (message.role != "assistant") fields.Fail("content", "is missing");
  } else if (content->is_string()) {
    message.content = content->get<std::string>();
  } else if (content->is_array()) {
    message.parts = ReadParts(*content, prefix, fields);
  } else {
    fields.Fail("content", "must be a string or a list of parts");
  }
  // What the model said in place of an answer.
  std::string refusal = fields.Text("refusal").value_or("");
  if (refusal.empty()) return;
  message.content_is_null = false;
  if (message.parts.empty()) {
    message.content += refusal;
  } else {
    message.parts.push_back(std::move(refusal));
  }
}

// As in transformers, reasoning may come under three names, and templates get it under two.
void ReadReasoning(Fields& fields, OrderedJson& more) {
  std::optional<std::string> reasoning = fields.Text("reasoning_content");
  for (const char* name : {"thinking", "reasoning"}) {
    const OrderedJson* other = fields.Take(name);
    if (!reasoning && other && other->is_string()) reasoning = other->get<std::string>();
  }
  if (!reasoning) return;
  more["reasoning_content"] = *reasoning;
  more["thinking"] = *reasoning;
}

void ReadToolCalls(Fields& fields, OrderedJson& more) {
  const OrderedJson* calls = fields.TakeUnlessOff("tool_calls");
  const OrderedJson* older_call = fields.TakeUnlessOff("function_call");
  if (calls && !calls->empty()) {
    if (!calls->is_array()) fields.Fail("tool_calls", "must be a list");
    more["tool_calls"] = *calls;
  } else if (older_call && !older_call->empty()) {
    if (!older_call->is_object()) fields.Fail("function_call", "must be an object");
    more["tool_calls"].push_back(OrderedJson{{"type", "function"}, {"function", *older_call}});
  }
}

absl::StatusOr<ChatMessage> ReadMessage(const OrderedJson& object, size_t index, Fields& body) {
  const std::string prefix = Cat("messages[", index, "].");
  Fields fields(object, prefix, &body);
  ChatMessage message{fields.Text("role").value_or("")};
  if (message.role.empty()) fields.Fail("role", "is missing");
  // OpenAI's newer name for the system role.
  if (message.role == "developer") message.role = "system";
  ReadContent(fields, prefix, message);
  OrderedJson more;
  for (const char* name : {"name", "tool_call_id"}) {
    if (std::optional<std::string> text = fields.Text(name)) more[name] = *std::move(text);
  }
  ReadReasoning(fields, more);
  ReadToolCalls(fields, more);
  if (fields.TakeUnlessOff("audio"))
    fields.Fail("audio", "is not supported: a message can hold only text");
  fields.Only("prefix", false, "a message cannot be continued; send the prompt as text instead");
  fields.Ignore({"annotations"});
  KVRELAY_RETURN_IF_ERROR(fields.Finish());
  return message;
}

std::string ReadVariables(Fields& fields) {
  OrderedJson variables = OrderedJson::object();
  // As in vLLM, these fields are template variables, which chat_template_kwargs may override.
  if (const OrderedJson* documents = fields.Take("documents")) variables["documents"] = *documents;
  if (const std::optional<std::string> effort = fields.Text("reasoning_effort")) {
    variables["reasoning_effort"] = *effort;
    if (*effort == "none") variables["enable_thinking"] = false;
  }
  if (const OrderedJson* given = fields.Take("chat_template_kwargs")) {
    given->is_object() ? variables.update(*given)
                       : fields.Fail("chat_template_kwargs", "must be an object");
  }
  const OrderedJson* tools = fields.TakeUnlessOff("tools");
  const OrderedJson* choice = fields.TakeUnlessOff("tool_choice");
  const bool has_tools = tools && !tools->empty();
  if (choice ? *choice != "none" && (has_tools || *choice != "auto") : has_tools) {
    fields.Fail(choice ? "tool_choice" : "tools",
                "is not supported, as no tool calls are parsed from the output; with "
                "\"tool_choice\": \"none\" "
                "the model sees the tools, and what it writes comes as text");
  }
  if (has_tools) variables["tools"] = *tools;
  fields.Ignore({"parallel_tool_calls"});
  return variables.dump();
}

}  // namespace

Chat ReadChat(Fields& fields) {
  fields.Only("add_special_tokens", false, "a chat template writes its own");
  Chat chat{.options = {fields.Bool("add_generation_prompt").value_or(true), ReadVariables(fields),
                        fields.Bool("parse_control_tokens").value_or(false)}};
  const OrderedJson* messages = fields.Take("messages");
  if (!messages || !messages->is_array() || messages->empty()) {
    fields.Fail("messages", "must be a list of at least one message");
    return chat;
  }
  for (const OrderedJson& object : *messages) {
    absl::StatusOr<ChatMessage> message = ReadMessage(object, chat.messages.size(), fields);
    fields.Update(message.status());
    if (!message.ok()) break;
    chat.messages.push_back(*std::move(message));
  }
  return chat;
}

}  // namespace kvrelay::http::openai
