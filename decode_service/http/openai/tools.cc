#include "decode_service/http/openai/tools.h"

#include <absl/functional/function_ref.h>

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/chat/chat_format.h"

namespace kvrelay::http::openai {
namespace {

using ToolMode = ToolChoice::Mode;

// Gets the readers of {"type": "function", "function": {...}} and of its inner object.
using FunctionReader = absl::FunctionRef<void(Fields& outer, Fields& function)>;

// Tools, calls and the choice of a tool all have that shape. Returns whether `object` was valid.
bool ReadFunction(const OrderedJson& object, std::string_view path, Fields& parent,
                  FunctionReader read) {
  Fields outer(object, Cat(path, "."), &parent);
  outer.Only("type", "function", "describe the tool as a function");
  if (const OrderedJson* inner = outer.Take("function")) {
    Fields function(*inner, Cat(path, ".function."), &outer);
    read(outer, function);
    outer.Update(function.Finish());
  } else {
    outer.Fail("function", "is missing");
  }
  const absl::Status status = outer.Finish();
  parent.Update(status);
  return status.ok();
}

// Reads the list `name` of `parent`, whose prefix is `prefix`, up to its first fault.
void ReadFunctions(Fields& parent, std::string_view prefix, const char* name, FunctionReader read) {
  const OrderedJson* list = parent.TakeUnlessOff(name);
  if (!list || list->empty()) return;
  if (!list->is_array()) return parent.Fail(name, "must be a list");
  for (size_t i = 0; i < list->size(); ++i) {
    if (!ReadFunction((*list)[i], Cat(prefix, name, "[", i, "]"), parent, read)) return;
  }
}

std::string ReadFunctionName(Fields& function) {
  const std::optional<std::string> name = function.Text("name");
  if (!name) function.Fail("name", "is missing");
  return name.value_or("");
}

Tool ReadTool(Fields& function) {
  Tool tool{.name = ReadFunctionName(function),
            .description = function.Text("description"),
            .is_strict = function.Bool("strict").value_or(false)};
  if (const OrderedJson* parameters = function.Take("parameters")) {
    if (!parameters->is_object())
      function.Fail("parameters", "must be a JSON schema, as an object");
    tool.parameters_json = parameters->dump();
  }
  return tool;
}

// JSON with a space after each comma and colon, which is how templates and models write arguments.
std::string DumpWithSpaces(const OrderedJson& value) {
  std::string text;
  bool is_in_string = false;
  bool is_escaped = false;
  for (const char byte : value.dump()) {
    text += byte;
    if (byte == '"' && !is_escaped) is_in_string = !is_in_string;
    is_escaped = byte == '\\' && !is_escaped;
    if (!is_in_string && (byte == ',' || byte == ':')) text += ' ';
  }
  return text;
}

ToolCall ReadCall(Fields& function) {
  ToolCall call{.name = ReadFunctionName(function)};
  if (const OrderedJson* arguments = function.Take("arguments")) {
    call.arguments =
        arguments->is_string() ? arguments->get<std::string>() : DumpWithSpaces(*arguments);
  }
  // The openai package adds this to the calls that it returns, and clients send them back.
  function.Ignore({"parsed_arguments"});
  return call;
}

// Leaves only the allowed tools in `options`, so that the model is offered none that it may not
// call.
void ReadAllowedTools(Fields& choice, ChatOptions& options) {
  const OrderedJson* object = choice.Take("allowed_tools");
  if (!object) return choice.Fail("allowed_tools", "is missing");
  constexpr char kPrefix[] = "tool_choice.allowed_tools.";
  Fields allowed(*object, kPrefix, &choice);
  const std::optional<std::string> mode = allowed.Text("mode");
  if (mode != "auto" && mode != "required") allowed.Fail("mode", R"(must be "auto" or "required")");
  if (mode == "required") options.tool_choice.mode = ToolMode::kRequired;

  std::set<std::string> known;
  for (const Tool& tool : options.tools) known.insert(tool.name);
  std::set<std::string> names;
  ReadFunctions(allowed, kPrefix, "tools", [&](Fields& /*outer*/, Fields& function) {
    std::string name = ReadFunctionName(function);
    if (!known.contains(name)) function.Fail("name", "is not among the tools");
    names.insert(std::move(name));
  });
  std::erase_if(options.tools, [&](const Tool& tool) { return !names.contains(tool.name); });
  choice.Update(allowed.Finish());
}

void ReadToolChoice(Fields& body, ChatOptions& options) {
  const OrderedJson* given = body.TakeUnlessOff("tool_choice");
  ToolChoice& choice = options.tool_choice;
  if (!given || *given == "auto") return;
  if (*given == "none" || *given == "required") {
    choice.mode = *given == "none" ? ToolMode::kNone : ToolMode::kRequired;
  } else if (!given->is_object()) {
    body.Fail("tool_choice", R"(must be "auto", "none", "required" or )"
                             R"({"type": "function", "function": {"name": "..."}})");
  } else if (Fields members(*given, "tool_choice.", &body);
             members.Text("type") == "allowed_tools") {
    ReadAllowedTools(members, options);
    body.Update(members.Finish());
  } else {
    choice.mode = ToolMode::kNamed;
    ReadFunction(*given, "tool_choice", body, [&](Fields& /*outer*/, Fields& function) {
      choice.name = ReadFunctionName(function);
    });
  }
}

}  // namespace

void ReadTools(Fields& body, ChatOptions& options) {
  ReadFunctions(body, "", "tools", [&](Fields& /*outer*/, Fields& function) {
    options.tools.push_back(ReadTool(function));
  });
  // The list is checked before `allowed_tools` shortens it, so that errors have the client's
  // indices. Rendering checks both again, but its errors are taken to be about the messages.
  body.Update(ValidateTools(options));
  ReadToolChoice(body, options);
  body.Update(ValidateTools(options));
  options.tool_choice.allows_parallel_calls = body.Bool("parallel_tool_calls").value_or(true);
}

void RefuseTools(Fields& body) {
  constexpr char kOnlyChats[] = "is supported only in a chat, which has messages";
  if (body.TakeUnlessOff("tools")) body.Fail("tools", kOnlyChats);
  const OrderedJson* choice = body.TakeUnlessOff("tool_choice");
  if (choice && *choice != "none" && *choice != "auto") body.Fail("tool_choice", kOnlyChats);
}

std::vector<ToolCall> ReadToolCalls(Fields& message, std::string_view prefix) {
  std::vector<ToolCall> calls;
  ReadFunctions(message, prefix, "tool_calls", [&](Fields& outer, Fields& function) {
    calls.push_back(ReadCall(function));
    calls.back().id = outer.Text("id").value_or("");
    outer.Ignore({"index", "provider_specific_fields"});
  });
  const OrderedJson* older_call = message.TakeUnlessOff("function_call");
  if (calls.empty() && older_call && !older_call->empty()) {
    Fields function(*older_call, Cat(prefix, "function_call."), &message);
    calls.push_back(ReadCall(function));
    message.Update(function.Finish());
  }
  return calls;
}

}  // namespace kvrelay::http::openai
