#include "decode_service/http/responses/tools.h"

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/base/status.h"

namespace kvrelay::http::responses {
namespace {

// Reads the `name` of an object whose `type` must be "function".
std::string ReadChosenName(Fields& choice, const std::set<std::string>& names) {
  if (const std::string type = choice.Text("type").value_or(""); type != "function") {
    choice.Fail("type", Cat("\"", type.substr(0, 64),
                            "\" is not supported: only function tools can be called"));
  }
  std::string name = choice.Text("name").value_or("");
  if (!names.contains(name)) choice.Fail("name", "must be that of a function in tools");
  return name;
}

void ReadMode(const std::string& mode, Fields& body, ChatOptions& options) {
  if (mode == "none") {
    options.tool_choice.mode = ToolChoice::Mode::kNone;
  } else if (mode == "required") {
    options.tool_choice.mode = ToolChoice::Mode::kRequired;
    if (options.tools.empty()) body.Fail("tool_choice", "is required, but no tool is a function");
  } else if (mode != "auto") {
    body.Fail("tool_choice", "must be auto, none, required or a function");
  }
}

void ReadChoiceObject(const OrderedJson& object, Fields& body, ChatOptions& options) {
  std::set<std::string> names;
  for (const Tool& tool : options.tools) names.insert(tool.name);
  Fields choice(object, "tool_choice.", &body);
  if (choice.Text("type") != "allowed_tools") {
    options.tool_choice.mode = ToolChoice::Mode::kNamed;
    options.tool_choice.name = ReadChosenName(choice, names);
  } else if (const OrderedJson* list = choice.Take("tools"); list && list->is_array()) {
    std::set<std::string> allowed;
    for (size_t i = 0; i < list->size(); ++i) {
      Fields entry((*list)[i], Cat("tool_choice.tools[", i, "]."), &choice);
      allowed.insert(ReadChosenName(entry, names));
      body.Update(entry.Finish());
    }
    std::erase_if(options.tools, [&](const Tool& tool) { return !allowed.contains(tool.name); });
    ReadMode(choice.Text("mode").value_or("auto"), body, options);
  } else {
    choice.Fail("tools", "must be a list");
  }
  body.Update(choice.Finish());
}

void ReadFunction(Fields& fields, ChatOptions& options, OrderedJson& echoed_tools) {
  Tool tool{fields.Text("name").value_or(""), fields.Text("description")};
  if (tool.name.empty()) fields.Fail("name", "is missing; in this API it stands beside type");
  const OrderedJson* parameters = fields.Take("parameters");
  if (parameters && !parameters->is_object()) fields.Fail("parameters", "must be a JSON schema");
  if (parameters) tool.parameters_json = parameters->dump();
  tool.is_strict = fields.Bool("strict").value_or(false);
  echoed_tools.push_back(OrderedJson{
      {"type", "function"},
      {"name", tool.name},
      {"description", tool.description ? OrderedJson(*tool.description) : OrderedJson()},
      {"parameters", parameters ? *parameters : OrderedJson()},
      {"strict", tool.is_strict}});
  options.tools.push_back(std::move(tool));
}

}  // namespace

void ReadTools(Fields& body, ChatOptions& options, OrderedJson& echo) {
  OrderedJson echoed_tools = OrderedJson::array();
  const OrderedJson* tools = body.TakeUnlessOff("tools");
  if (tools && !tools->is_array()) return body.Fail("tools", "must be a list");
  for (size_t i = 0; tools && i < tools->size(); ++i) {
    Fields tool((*tools)[i], Cat("tools[", i, "]."), &body);
    const std::optional<std::string> type = tool.Text("type");
    if (!type) tool.Fail("type", "is missing");
    if (type == "function") {
      ReadFunction(tool, options, echoed_tools);
    } else {
      tool.TakeRest();
    }
    body.Update(tool.Finish());
  }
  echo["tools"] = std::move(echoed_tools);

  const OrderedJson* choice = body.TakeUnlessOff("tool_choice");
  if (choice && choice->is_string()) {
    ReadMode(choice->get<std::string>(), body, options);
  } else if (choice) {
    ReadChoiceObject(*choice, body, options);
  }
  echo["tool_choice"] = choice ? *choice : OrderedJson("auto");
  options.tool_choice.allows_parallel_calls = body.Bool("parallel_tool_calls").value_or(true);
  echo["parallel_tool_calls"] = options.tool_choice.allows_parallel_calls;
}

}  // namespace kvrelay::http::responses
