#include "decode_service/grpc/chat_proto.h"

#include <utility>

#include "common/base/status.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {
namespace {

absl::StatusOr<ChatMessage> ChatMessageOf(const v1::ChatMessage& proto) {
  ChatMessage message{proto.role(), proto.content()};
  if (proto.has_name()) message.name = proto.name();
  if (proto.has_reasoning()) message.reasoning = proto.reasoning();
  if (proto.has_tool_call_id()) message.tool_call_id = proto.tool_call_id();
  for (const v1::ToolCall& call : proto.tool_calls()) {
    if (call.name().empty()) return InvalidArgument("a tool call needs a name");
    message.tool_calls.push_back({call.id(), call.name(), call.arguments_json()});
  }
  if (HasReasoningOrCalls(message) && message.role != "assistant") {
    return InvalidArgument("reasoning and tool_calls are only for the role assistant");
  }
  if (!proto.tool_call_id().empty() && message.role != "tool") {
    return InvalidArgument("tool_call_id is only for the role tool");
  }
  return message;
}

Tool ToolOf(const v1::Tool& proto) {
  Tool tool{.name = proto.name(),
            .parameters_json = proto.parameters_json(),
            .is_strict = proto.strict()};
  if (proto.has_description()) tool.description = proto.description();
  return tool;
}

absl::StatusOr<ToolChoice> ToolChoiceOf(const v1::ToolChoice& proto) {
  if (!v1::ToolMode_IsValid(proto.mode())) {
    return InvalidArgument("chat.tool_choice.mode must be UNSPECIFIED, NONE or REQUIRED, not ",
                           proto.mode());
  }
  ToolChoice choice{.name = proto.name()};
  if (proto.has_name()) choice.mode = ToolChoice::Mode::kNamed;
  if (proto.mode() == v1::TOOL_MODE_NONE) choice.mode = ToolChoice::Mode::kNone;
  if (proto.mode() == v1::TOOL_MODE_REQUIRED) choice.mode = ToolChoice::Mode::kRequired;
  if (proto.has_parallel_calls()) choice.allows_parallel_calls = proto.parallel_calls();
  return choice;
}

}  // namespace

absl::StatusOr<Chat> FromProto(const v1::Chat& proto, bool asks_for_answer) {
  Chat chat;
  ChatOptions& options = chat.options;
  options.add_generation_prompt =
      proto.has_add_generation_prompt() ? proto.add_generation_prompt() : asks_for_answer;
  options.variables_json = proto.template_variables_json();
  options.parse_control_tokens = proto.parse_control_tokens();
  options.continue_final_message = proto.continue_final_message();
  options.reasoning_effort = proto.reasoning_effort();
  KVRELAY_ASSIGN_OR_RETURN(options.tool_choice, ToolChoiceOf(proto.tool_choice()));
  for (const v1::Tool& tool : proto.tools()) options.tools.push_back(ToolOf(tool));
  for (const v1::ChatMessage& given : proto.messages()) {
    absl::StatusOr<ChatMessage> message = ChatMessageOf(given);
    if (!message.ok()) {
      return Annotate(message.status(), Cat("chat.messages[", chat.messages.size(), "]"));
    }
    chat.messages.push_back(*std::move(message));
  }
  return chat;
}

v1::ChatMessage ToProto(const ChatMessage& message) {
  v1::ChatMessage proto;
  proto.set_role(message.role);
  proto.set_content(ContentAsText(message));
  if (message.name) proto.set_name(*message.name);
  if (message.reasoning) proto.set_reasoning(*message.reasoning);
  if (message.tool_call_id) proto.set_tool_call_id(*message.tool_call_id);
  for (const ToolCall& call : message.tool_calls) {
    v1::ToolCall& added = *proto.add_tool_calls();
    added.set_id(call.id);
    added.set_name(call.name);
    added.set_arguments_json(call.arguments);
  }
  return proto;
}

}  // namespace kvrelay
