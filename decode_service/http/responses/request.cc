#include "decode_service/http/responses/request.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "decode_service/http/responses/input.h"
#include "decode_service/http/responses/tools.h"
#include "decode_service/http/sampling_fields.h"

namespace kvrelay::http::responses {
namespace {

constexpr char kNoLogprobs[] = "logprobs come only from /v1/chat/completions and /v1/completions";

// Each field, with the reason. They ask for nothing when they are off.
constexpr Fields::Refusal kRefusedFields[] = {
    {"background", "keep the request open, or use a resumable stream"},
    {"conversation", "use previous_response_id"},
    {"prompt", "no prompt templates are stored; use instructions"},
    {"context_management", "nothing is compacted; use truncation"},
    {"moderation", "the worker has no moderation model"},
    {"messages", "this route takes input"},
    {"response_format", "this route takes text.format"},
    {"max_tokens", "this route takes max_output_tokens"},
    {"stop", "use /v1/chat/completions"},
    {"logit_bias", "use /v1/chat/completions"},
    {"structured_outputs", "use text.format, or /v1/chat/completions"}};

void ReadSampling(Fields& body, GenerateParams& params) {
  ReadSamplingWithPenalties(body, params);
  params.priority = body.Integer("priority").value_or(0);
  params.max_tokens = body.Integer("max_output_tokens");
  if (params.max_tokens.value_or(1) < 1) body.Fail("max_output_tokens", "must be at least 1");
}

void ReadFormat(Fields& format, GenerateParams& params) {
  const std::optional<std::string> type = format.Text("type");
  if (type == "json_object") {
    params.constraint = Constraint{Constraint::Kind::kJsonSchema, kAnyJsonObject};
  } else if (type == "json_schema") {
    const OrderedJson* schema = format.Take("schema");
    if (!schema || !schema->is_object()) return format.Fail("schema", "must be a JSON schema");
    params.constraint = Constraint{Constraint::Kind::kJsonSchema, schema->dump()};
    format.Ignore({"name", "description", "strict"});  // A schema is always enforced.
  } else if (type != "text") {
    format.Fail("type", "must be text, json_object or json_schema");
  }
}

void ReadText(Fields& body, ResponseRequest& request) {
  request.echo["text"]["format"]["type"] = "text";
  const OrderedJson* object = body.TakeUnlessOff("text");
  if (!object) return;
  Fields text(*object, "text.", &body);
  text.Only("verbosity", "medium", "ask for the length that you want in the prompt");
  if (const OrderedJson* given = text.Take("format")) {
    Fields format(*given, "text.format.", &text);
    ReadFormat(format, request.params);
    text.Update(format.Finish());
    request.echo["text"]["format"] = *given;
  }
  body.Update(text.Finish());
}

void ReadReasoningOptions(Fields& body, ResponseRequest& request) {
  request.echo["reasoning"] = {{"effort", nullptr}, {"summary", nullptr}};
  const OrderedJson* object = body.TakeUnlessOff("reasoning");
  if (!object) return;
  Fields reasoning(*object, "reasoning.", &body);
  if (const std::optional<std::string> effort = reasoning.Text("effort")) {
    request.options.reasoning_effort = *effort;
    request.echo["reasoning"]["effort"] = *effort;
  }
  reasoning.Ignore({"summary", "generate_summary"});  // The reasoning comes whole.
  reasoning.Only("context", "auto", "the chat template decides which reasoning the model sees");
  reasoning.Only("mode", "standard", "use reasoning.effort");
  body.Update(reasoning.Finish());
}

// Every other value asks for a detail of an item that is never produced, or for reasoning in a form
// that can be sent back, as the plain text can.
void CheckInclude(Fields& body) {
  const OrderedJson* include = body.TakeUnlessOff("include");
  if (!include) return;
  if (!include->is_array()) return body.Fail("include", "must be a list");
  if (std::count(include->begin(), include->end(), "message.output_text.logprobs") > 0) {
    body.Fail("include", Cat("cannot have message.output_text.logprobs: ", kNoLogprobs));
  }
}

void ReadMetadata(Fields& body, OrderedJson& echo) {
  const OrderedJson* metadata = body.Take("metadata");
  const auto is_text = [](const OrderedJson& value) { return value.is_string(); };
  if (metadata &&
      !(metadata->is_object() && std::all_of(metadata->begin(), metadata->end(), is_text))) {
    body.Fail("metadata", "must be an object of strings");
  }
  echo["metadata"] = metadata ? *metadata : OrderedJson::object();
}

}  // namespace

ResponseRequest ReadRequest(Fields& body) {
  body.Refuse(kRefusedFields);
  body.Only("top_logprobs", 0, kNoLogprobs);
  CheckInclude(body);
  // None of these changes the answer. max_tool_calls bounds only the tools that a server runs.
  body.Ignore({"user", "safety_identifier", "service_tier", "stream_options", "max_tool_calls",
               "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
               "client_metadata"});

  ResponseRequest request;
  request.instructions = body.Text("instructions").value_or("");
  request.items = TakeInputItems(body);
  if (body.TakeUnlessOff("previous_response_id")) {
    request.previous_id = body.Text("previous_response_id");
  }
  request.stores = body.Bool("store").value_or(true);
  const std::string truncation = body.Text("truncation").value_or("disabled");
  request.truncates = truncation == "auto";
  if (!request.truncates && truncation != "disabled") {
    body.Fail("truncation", "must be auto or disabled");
  }
  if (const OrderedJson* variables = body.Take("chat_template_kwargs")) {
    if (!variables->is_object()) body.Fail("chat_template_kwargs", "must be an object");
    request.options.variables_json = variables->dump();
  }
  ReadSampling(body, request.params);

  for (const char* name :
       {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"}) {
    const OrderedJson* value = body.Take(name);
    request.echo[name] = value ? *value : OrderedJson();
  }
  request.echo["truncation"] = truncation;
  ReadMetadata(body, request.echo);
  ReadTools(body, request.options, request.echo);
  ReadText(body, request);
  ReadReasoningOptions(body, request);
  return request;
}

}  // namespace kvrelay::http::responses
