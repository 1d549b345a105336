#include "decode_service/http/anthropic/requests.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/http/anthropic/conversation.h"
#include "decode_service/http/sampling_fields.h"

namespace kvrelay::http::anthropic {
namespace {

// Fields that ask for a service of Anthropic's, each with the reason for refusing it.
constexpr Fields::Refusal kServices[] = {
    {"container", "the worker runs no code"},
    {"mcp_servers", "call the servers from the client, and pass their tools in tools"},
    {"compaction", "ask for a summary in a message"}};

// Whether the edit of context_management leaves the prompt as it is. Claude Code sends this one.
bool KeepsAllThinking(const OrderedJson& edit) {
  Fields fields(edit);
  const OrderedJson* keep = fields.Take("keep");
  return fields.Text("type").value_or("").starts_with("clear_thinking_") && keep &&
         (*keep == "all" || Fields(*keep).Text("type") == "all");
}

void RefuseServices(Fields& body) {
  body.Refuse(kServices);
  body.Only("resumption", OrderedJson{{"type", "disabled"}}, "send the cut answer as a prefill");
  if (const OrderedJson* object = body.Take("context_management")) {
    Fields management(*object, "context_management.", &body);
    const OrderedJson* edits = management.Take("edits");
    if (edits && !std::all_of(edits->begin(), edits->end(), KeepsAllThinking)) {
      management.Fail("edits", "is not supported: shorten the conversation before you send it");
    }
    body.Update(management.Finish());
  }
}

void ReadParams(Fields& body, GenerateParams& params) {
  params.max_tokens = body.Integer("max_tokens");
  ReadBasicSampling(body, params);
  params.priority = body.Integer("priority").value_or(0);
  const OrderedJson* stops = body.TakeUnlessOff("stop_sequences");
  if (!stops) return;
  const auto is_text = [](const OrderedJson& stop) { return stop.is_string() && !IsOff(stop); };
  if (!stops->is_array() || !std::all_of(stops->begin(), stops->end(), is_text)) {
    return body.Fail("stop_sequences", "must be a list of strings, none of them empty");
  }
  params.stop_strings.emplace(stops->get<std::vector<std::string>>());
}

Tool ReadTool(Fields& fields) {
  if (const std::string type = fields.Text("type").value_or("custom"); type != "custom") {
    fields.Fail("type", Cat("\"", type,
                            "\" is not supported: the worker has no tools of its own; describe "
                            "the tool with an input_schema, and run it in the client"));
  }
  Tool tool{.name = RequiredText(fields, "name"),
            .description = fields.Text("description"),
            .is_strict = fields.Bool("strict").value_or(false)};
  if (const OrderedJson* schema = fields.Take("input_schema"); schema && schema->is_object()) {
    tool.parameters_json = schema->dump();
  } else {
    fields.Fail("input_schema", "must be a JSON schema, which is an object");
  }
  if (const OrderedJson* examples = fields.TakeUnlessOff("input_examples")) {
    tool.description = Cat(tool.description.value_or(""), tool.description ? "\n" : "",
                           "Examples of its input: ", examples->dump());
  }
  fields.Only("defer_loading", false, "the model always sees every tool");
  fields.Only("allowed_callers", OrderedJson::array({"direct"}), "the worker runs no code");
  fields.Ignore({"cache_control", "eager_input_streaming"});
  return tool;
}

void ReadTools(Fields& body, std::vector<Tool>& tools) {
  const OrderedJson* list = body.Take("tools");
  if (!list) return;
  if (!list->is_array()) return body.Fail("tools", "must be a list");
  for (const OrderedJson& object : *list) {
    Fields fields(object, Cat("tools[", tools.size(), "]."), &body);
    tools.push_back(ReadTool(fields));
    if (const absl::Status status = fields.Finish(); !status.ok()) return body.Update(status);
  }
}

void ReadToolChoice(Fields& body, ToolChoice& choice) {
  const OrderedJson* object = body.Take("tool_choice");
  if (!object) return;
  Fields fields(*object, "tool_choice.", &body);
  const std::string type = RequiredText(fields, "type");
  if (type == "any") {
    choice.mode = ToolChoice::Mode::kRequired;
  } else if (type == "tool") {
    choice.mode = ToolChoice::Mode::kNamed;
    choice.name = RequiredText(fields, "name");
  } else if (type == "none") {
    choice.mode = ToolChoice::Mode::kNone;
  } else if (type != "auto") {
    fields.Fail("type", "must be auto, any, tool or none");
  }
  choice.allows_parallel_calls = !fields.Bool("disable_parallel_tool_use").value_or(false);
  body.Update(fields.Finish());
}

// Reads the member `name` of the object at `path`.
void ReadOutputFormat(Fields& parent, std::string_view path, const char* name,
                      MessagesRequest& request) {
  const OrderedJson* object = parent.Take(name);
  if (!object) return;
  if (request.params.constraint) parent.Fail(name, "cannot be combined with output_format");
  if (request.chat.options.continue_final_message) {
    parent.Fail(name, "cannot be combined with a prefill; end the messages with the user's");
  }
  Fields format(*object, Cat(path, name, "."), &parent);
  if (RequiredText(format, "type") != "json_schema") format.Fail("type", "must be json_schema");
  if (const OrderedJson* schema = format.Take("schema"); schema && schema->is_object()) {
    request.params.constraint = Constraint{Constraint::Kind::kJsonSchema, schema->dump()};
  } else {
    format.Fail("schema", "must be a JSON schema, which is an object");
  }
  parent.Update(format.Finish());
}

void ReadOutputConfig(Fields& body, MessagesRequest& request) {
  ReadOutputFormat(body, "", "output_format", request);  // The older name.
  const OrderedJson* object = body.Take("output_config");
  if (!object) return;
  Fields config(*object, "output_config.", &body);
  ReadOutputFormat(config, "output_config.", "format", request);
  if (const std::optional<std::string> effort = config.Text("effort")) {
    constexpr std::string_view kEfforts[] = {"low", "medium", "high", "xhigh", "max"};
    if (std::count(std::begin(kEfforts), std::end(kEfforts), *effort) == 0) {
      config.Fail("effort", "must be low, medium, high, xhigh or max");
    }
    request.chat.options.reasoning_effort = *effort;
  }
  if (config.Take("task_budget")) config.Fail("task_budget", "is not supported: use max_tokens");
  body.Update(config.Finish());
}

// The effort must have been read.
void ReadThinking(Fields& body, MessagesRequest& request) {
  ChatOptions& options = request.chat.options;
  const OrderedJson* object = body.Take("thinking");
  if (!object) {
    // Callers that have not asked for thinking commonly take the first block for the text.
    if (options.reasoning_effort.empty()) options.variables_json = R"({"enable_thinking":false})";
    return;
  }
  Fields thinking(*object, "thinking.", &body);
  const std::string type = RequiredText(thinking, "type");
  if (type == "enabled" || type == "adaptive") {
    options.variables_json = R"({"enable_thinking":true})";
  } else if (type == "disabled") {
    options.reasoning_effort = "none";
  } else {
    thinking.Fail("type", "must be enabled, adaptive or disabled");
  }
  // Nothing enforces a budget, but "enabled" cannot be sent without one. Templates that know how to
  // ask the model for one read this variable.
  if (const std::optional<int> budget = thinking.Integer("budget_tokens");
      budget && type == "enabled") {
    if (*budget < 1) thinking.Fail("budget_tokens", "must be at least 1");
    options.variables_json = Cat(R"({"enable_thinking":true,"thinking_budget":)", *budget, "}");
  }
  const std::string display = thinking.Text("display").value_or("summarized");
  if (display != "summarized" && display != "omitted") {
    thinking.Fail("display", "must be summarized or omitted");
  }
  request.omits_thinking = display == "omitted";
  body.Update(thinking.Finish());
}

}  // namespace

MessagesRequest ReadMessagesRequest(Fields& body) {
  RefuseServices(body);
  MessagesRequest request{.chat = ReadConversation(body)};
  ReadParams(body, request.params);
  ReadTools(body, request.chat.options.tools);
  ReadToolChoice(body, request.chat.options.tool_choice);
  ReadOutputConfig(body, request);
  ReadThinking(body, request);
  // None of these changes the answer.
  body.Ignore({"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics",
               "fallbacks"});
  return request;
}

}  // namespace kvrelay::http::anthropic
