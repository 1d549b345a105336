#include "client/command/tool_flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <string>
#include <utility>
#include <vector>

#include "client/command/flag_values.h"
#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

// `value` is JSON if it begins as an object or a list does, and otherwise names a file of JSON.
absl::StatusOr<OrderedJson> ReadJsonArgument(const std::string& value) {
  const absl::string_view start = absl::StripLeadingAsciiWhitespace(value);
  if (absl::StartsWith(start, "{") || absl::StartsWith(start, "[")) return ParseOrderedJson(value);
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadUserText(value));
  absl::StatusOr<OrderedJson> json = ParseOrderedJson(text);
  KVRELAY_RETURN_IF_ERROR(Annotate(json.status(), value));
  return json;
}

// The member `key` if there is one, and otherwise `json` itself.
const OrderedJson& Unwrapped(const OrderedJson& json, const char* key) {
  return json.contains(key) ? json[key] : json;
}

absl::Status SetJsonSchema(v1::GenerateRequest& request, const std::string& value) {
  KVRELAY_ASSIGN_OR_RETURN(const OrderedJson json, ReadJsonArgument(value));
  // OpenAI's response_format wraps a schema twice. Neither key is a keyword of JSON Schema.
  const OrderedJson& schema = Unwrapped(Unwrapped(json, "json_schema"), "schema");
  request.mutable_structured_output()->set_json_schema(schema.dump());
  return absl::OkStatus();
}

absl::Status ReadTool(const OrderedJson& entry, v1::Tool& tool) {
  const OrderedJson& function = Unwrapped(entry, "function");
  if (!function.contains("name")) return InvalidArgument("it must be a function with a name");
  for (const auto& member : function.items()) {
    const std::string& key = member.key();
    const OrderedJson& value = member.value();
    if (value.is_null() || (key == "type" && value == "function")) continue;
    if (key == "name" && value.is_string()) {
      tool.set_name(value.get<std::string>());
    } else if (key == "description" && value.is_string()) {
      tool.set_description(value.get<std::string>());
    } else if (key == "parameters" || key == "input_schema") {
      tool.set_parameters_json(value.dump());
    } else if (key == "strict" && value.is_boolean()) {
      tool.set_strict(value.get<bool>());
    } else {
      return InvalidArgument("\"", key, "\" is unknown or has the wrong type; a tool takes name, ",
                             "description, parameters and strict");
    }
  }
  return absl::OkStatus();
}

absl::Status AddToolsFrom(v1::Chat& chat, const std::string& value) {
  KVRELAY_ASSIGN_OR_RETURN(const OrderedJson json, ReadJsonArgument(value));
  const OrderedJson& tools = Unwrapped(json, "tools");
  if (!tools.is_array()) return ReadTool(tools, *chat.add_tools());
  for (size_t i = 0; i < tools.size(); ++i) {
    KVRELAY_RETURN_IF_ERROR(Annotate(ReadTool(tools[i], *chat.add_tools()), Cat("tools[", i, "]")));
  }
  return absl::OkStatus();
}

absl::Status SetToolChoice(v1::Chat& chat, const std::string& value) {
  v1::ToolChoice& choice = *chat.mutable_tool_choice();
  if (value == "auto") {
    choice.set_mode(v1::TOOL_MODE_UNSPECIFIED);
  } else if (value == "none") {
    choice.set_mode(v1::TOOL_MODE_NONE);
  } else if (value == "required") {
    choice.set_mode(v1::TOOL_MODE_REQUIRED);
  } else {
    choice.set_name(value);
  }
  return CheckUtf8(value);
}

absl::Status AddToolResult(std::vector<v1::ChatMessage>& results, const std::string& value) {
  const size_t equals = value.find('=');
  if (equals == std::string::npos) return InvalidArgument("\"", value, "\" is not ID=TEXT");
  v1::ChatMessage& result = results.emplace_back();
  result.set_role("tool");
  result.set_tool_call_id(value.substr(0, equals));
  result.set_content(value.substr(equals + 1));
  return CheckUtf8(value);
}

}  // namespace

void AddToolFlags(const FlagGroup& command, Options& options) {
  const FlagGroup flags = command.Under("Tools and reasoning");
  v1::Chat& chat = options.chat_settings;
  flags.Value("--tools", "FILE", "A JSON list of functions that the model may call; repeatable",
              std::bind_front(AddToolsFrom, std::ref(chat)));
  flags.Value("--tool-choice", "CHOICE", "auto, none, required or a tool's name (auto)",
              std::bind_front(SetToolChoice, std::ref(chat)));
  flags.Switch("--no-parallel-calls", "Allow at most one call in an answer",
               [&chat] { chat.mutable_tool_choice()->set_parallel_calls(false); });
  flags.Value("--reasoning-effort", "EFFORT", "Such as low or high; none turns reasoning off",
              StoreText(*chat.mutable_reasoning_effort()));
}

void AddHistoryFlags(const FlagGroup& command, Options& options) {
  const FlagGroup flags = command.Under("Tools and reasoning");
  flags.Value("--tool-result", "ID=TEXT", "The result of a session's call; repeatable",
              std::bind_front(AddToolResult, std::ref(options.tool_results)));
  flags.Switch("--continue-final-message", "Continue the last message instead of answering it",
               [&options] { options.chat_settings.set_continue_final_message(true); });
}

void AddStructuredOutputFlags(const FlagGroup& command, v1::GenerateRequest& request) {
  const FlagGroup flags = command.Under("Structured output");
  const auto set_regex = [&request](const std::string& value) {
    return StoreText(*request.mutable_structured_output()->mutable_regex())(value);
  };
  const auto add_choice = [&request](const std::string& value) {
    return StoreText(*request.mutable_structured_output()->mutable_choice()->add_texts())(value);
  };
  const auto set_grammar = [&request](const std::string& path) -> absl::Status {
    KVRELAY_ASSIGN_OR_RETURN(*request.mutable_structured_output()->mutable_grammar(),
                             ReadUserText(path));
    return absl::OkStatus();
  };
  const std::vector<DeclaredFlag> forms = {
      flags.Value("--json-schema", "JSON|FILE", "Answer with JSON that is valid under this schema",
                  std::bind_front(SetJsonSchema, std::ref(request))),
      flags.Value("--regex", "PATTERN", "Answer with text that this matches", set_regex),
      flags.Value("--choice", "TEXT", "Answer with one of these texts; repeatable", add_choice),
      flags.Value("--grammar", "FILE", "Answer in this EBNF grammar", set_grammar)};
  for (size_t i = 0; i < forms.size(); ++i) {
    for (size_t j = 0; j < i; ++j) forms[i].Excludes(forms[j]);
  }
}

}  // namespace kvrelay::command
