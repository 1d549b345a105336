#include "decode_service/http/openai/messages.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/http/openai/tools.h"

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
    if (type && type != "text" && type != "refusal") {
      message.Fail(name, Cat("has the type \"", type->substr(0, 64),
                             "\", which is not supported: the model reads only text"));
      break;
    }
    if (type) text = part.Text(type->c_str());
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

// As in transformers, reasoning may come under three names.
std::optional<std::string> ReadReasoning(Fields& fields) {
  std::optional<std::string> reasoning = fields.Text("reasoning_content");
  for (const char* name : {"thinking", "reasoning"}) {
    const OrderedJson* other = fields.Take(name);
    const bool is_blank = !reasoning || reasoning->empty();
    if (is_blank && other && other->is_string()) reasoning = other->get<std::string>();
  }
  return reasoning;
}

absl::StatusOr<ChatMessage> ReadMessage(const OrderedJson& object, size_t index, Fields& body) {
  const std::string prefix = Cat("messages[", index, "].");
  Fields fields(object, prefix, &body);
  ChatMessage message{fields.Text("role").value_or("")};
  if (message.role.empty()) fields.Fail("role", "is missing");
  // OpenAI's newer name for the system role.
  if (message.role == "developer") message.role = "system";
  ReadContent(fields, prefix, message);
  message.name = fields.Text("name");
  message.tool_call_id = fields.Text("tool_call_id");
  message.reasoning = ReadReasoning(fields);
  message.tool_calls = ReadToolCalls(fields, prefix);
  if (fields.TakeUnlessOff("audio"))
    fields.Fail("audio", "is not supported: a message can hold only text");
  fields.Only("prefix", false, "set continue_final_message in the request instead");
  // Clients send these back with an answer.
  fields.Ignore({"annotations", "parsed", "provider_specific_fields"});
  KVRELAY_RETURN_IF_ERROR(fields.Finish());
  return message;
}

std::string ReadVariables(Fields& fields) {
  OrderedJson variables = OrderedJson::object();
  // As in vLLM, this field is a template variable, which chat_template_kwargs may override.
  if (const OrderedJson* documents = fields.Take("documents")) variables["documents"] = *documents;
  if (const OrderedJson* given = fields.Take("chat_template_kwargs")) {
    given->is_object() ? variables.update(*given)
                       : fields.Fail("chat_template_kwargs", "must be an object");
  }
  return variables.dump();
}

ChatOptions ReadChatOptions(Fields& fields) {
  const std::optional<bool> opens_answer = fields.Bool("add_generation_prompt");
  ChatOptions options{
      .add_generation_prompt = opens_answer.value_or(true),
      .variables_json = ReadVariables(fields),
      .parse_control_tokens = fields.Bool("parse_control_tokens").value_or(false),
      .continue_final_message = fields.Bool("continue_final_message").value_or(false),
      .reasoning_effort = fields.Text("reasoning_effort").value_or("")};
  if (options.continue_final_message && opens_answer.value_or(false)) {
    fields.Fail("continue_final_message",
                "cannot be combined with add_generation_prompt, which begins a new message");
  }
  ReadTools(fields, options);
  return options;
}

}  // namespace

Chat ReadChat(Fields& fields) {
  fields.Only("add_special_tokens", false, "a chat template writes its own");
  Chat chat{.options = ReadChatOptions(fields)};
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
