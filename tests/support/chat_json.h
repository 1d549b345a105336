#pragma once

#include "common/base/json.h"
#include "common/text/template/chat.h"

namespace kvrelay::test {

// Reads a message of a fixture, in the shape that transformers takes.
inline ChatMessage MessageFromJson(const OrderedJson& json) {
  ChatMessage message{json.at("role"), json.at("content")};
  if (json.contains("name")) message.name = json.at("name");
  if (json.contains("tool_call_id")) message.tool_call_id = json.at("tool_call_id");
  if (json.contains("reasoning_content")) message.reasoning = json.at("reasoning_content");
  for (const OrderedJson& call : json.value("tool_calls", OrderedJson::array())) {
    const OrderedJson& function = call.at("function");
    const OrderedJson& arguments = function.at("arguments");
    message.tool_calls.push_back(
        {call.value("id", ""), function.at("name"),
         arguments.is_string() ? arguments.get<std::string>() : arguments.dump()});
  }
  return message;
}

}  // namespace kvrelay::test
