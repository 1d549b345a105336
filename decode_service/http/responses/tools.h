#pragma once

#include "common/text/template/chat.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http::responses {

// Reads `tools`, `tool_choice` and `parallel_tool_calls` into `options`, and adds them to `echo` as
// a response reports them. Tools that are not functions are left out of both.
void ReadTools(Fields& body, ChatOptions& options, OrderedJson& echo);

}  // namespace kvrelay::http::responses
