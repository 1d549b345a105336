#pragma once

#include <string_view>
#include <vector>

#include "common/text/template/chat.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http::openai {

// Reads `tools`, `tool_choice` and `parallel_tool_calls` into `options`.
void ReadTools(Fields& body, ChatOptions& options);

// For a prompt that is no chat: fails `body` if it has tools or asks for a call.
void RefuseTools(Fields& body);

// Reads the calls of an earlier answer. `prefix` is that of `message`, as in "messages[2].".
std::vector<ToolCall> ReadToolCalls(Fields& message, std::string_view prefix);

}  // namespace kvrelay::http::openai
