#include "decode_service/openai/messages.h"

#include "common/base/status.h"

namespace kvrelay::openai {
namespace {

// Parts are joined by a line break, as vLLM joins them.
std::string ReadContent(Fields& message) {
  const OrderedJson* content = message.Take("content");
  if (!content) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) message.Fail("content", "must be a string or a list of parts");
  std::string text;
  for (size_t i = 0; content->is_array() && i < content->size(); ++i) {
    const OrderedJson& part = (*content)[i];
    if (!part.contains("type") || part["type"] != "text" || !part.contains("text") ||
        !part["text"].is_string()) {
      message.Fail(Cat("content[", i, "]"),
                   R"(is not supported: a part must be {"type": "text", "text": "..."})");
      break;
    }
    absl::StrAppend(&text, i == 0 ? "" : "\n", part["text"].get_ref<const std::string&>());
  }
  return text;
}

OrderedJson ReadToolCalls(OrderedJson calls, Fields& message) {
  if (!calls.is_array()) message.Fail("tool_calls", "must be a list");
  for (size_t i = 0; calls.is_array() && i < calls.size(); ++i) {
    if (!calls[i].contains("function") || !calls[i]["function"].contains("arguments")) continue;
    OrderedJson& arguments = calls[i]["function"]["arguments"];
    if (!arguments.is_string()) continue;
    const auto text = arguments.get<std::string>();
    absl::StatusOr<OrderedJson> parsed = ParseOrderedJson(text.empty() ? "{}" : text);
    if (parsed.ok()) {
      arguments = *std::move(parsed);
    } else {
      message.Fail(Cat("tool_calls[", i, "].function.arguments"),
                   Cat("is ", parsed.status().message()));
    }
  }
  return calls;
}

absl::StatusOr<ChatMessage> ReadMessage(const OrderedJson& object, size_t index) {
  Fields fields(object, Cat("messages[", index, "]."));
  ChatMessage message{fields.Text("role").value_or(""), ReadContent(fields)};
  if (message.role.empty()) fields.Fail("role", "is missing");
  if (message.role != "assistant" && !fields.Take("content")) fields.Fail("content", "is missing");
  message.content += fields.Text("refusal").value_or("");    // what it said instead
  if (message.role == "developer") message.role = "system";  // its newer name
  OrderedJson more;
  for (const char* name : {"name", "tool_call_id", "reasoning_content"}) {
    if (std::optional<std::string> text = fields.Text(name)) more[name] = *std::move(text);
  }
  if (const OrderedJson* calls = fields.Take("tool_calls"); calls && !calls->empty()) {
    more["tool_calls"] = ReadToolCalls(*calls, fields);
  }
  fields.Ignore({"annotations"});
  KVRELAY_RETURN_IF_ERROR(fields.Finish());
  if (!more.is_null()) message.fields_json = more.dump();
  return message;
}

std::string ReadVariables(Fields& fields) {
  OrderedJson variables = OrderedJson::object();
  if (const OrderedJson* given = fields.Take("chat_template_kwargs")) {
    given->is_object() ? variables.update(*given)
                       : fields.Fail("chat_template_kwargs", "must be an object");
  }
  const OrderedJson* tools = fields.Take("tools");
  const OrderedJson* choice = fields.Take("tool_choice");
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

Conversation ReadConversation(Fields& fields) {
  Conversation conversation{
      .options = {fields.Bool("add_generation_prompt").value_or(true), ReadVariables(fields)}};
  const OrderedJson* messages = fields.Take("messages");
  if (!messages || !messages->is_array() || messages->empty()) {
    fields.Fail("messages", "must be a list of at least one message");
    return conversation;
  }
  for (const OrderedJson& object : *messages) {
    absl::StatusOr<ChatMessage> message = ReadMessage(object, conversation.messages.size());
    fields.Update(message.status());
    if (!message.ok()) break;
    conversation.messages.push_back(*std::move(message));
  }
  return conversation;
}

}  // namespace kvrelay::openai
