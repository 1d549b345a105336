#pragma once

#include <string>

#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/text/template/chat.h"

namespace kvrelay {

// Returns the tool in OpenAI's shape, with the members that the client has given.
inline std::string ToolAsJson(const Tool& tool) {
  std::string json = Cat(R"({"type": "function", "function": {"name": )", JsonString(tool.name));
  if (tool.description) json += Cat(R"(, "description": )", JsonString(*tool.description));
  if (!tool.parameters_json.empty()) json += Cat(R"(, "parameters": )", tool.parameters_json);
  if (tool.is_strict) json += R"(, "strict": true)";
  return json + "}}";
}

}  // namespace kvrelay
