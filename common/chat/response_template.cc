#include "common/chat/response_template.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/chat/markers.h"

namespace kvrelay::chat {
namespace {

using enum CallStep::Kind;

std::string TextMember(const Json& object, std::string_view key) {
  const Json* member = FindMember(object, key);
  return member && member->is_string() ? member->get<std::string>() : "";
}

// Reads a regular expression that is made of plain text, \s* and a group called `name`.
absl::StatusOr<std::vector<CallStep>> StepsOfPattern(std::string_view pattern) {
  std::vector<CallStep> steps;
  for (std::string_view rest = pattern; !rest.empty();) {
    if (rest.starts_with("\\s*")) {
      if (!steps.empty()) steps.push_back({kSpace});
      rest.remove_prefix(3);
      continue;
    }
    if (rest.starts_with("(?P<name>") && rest.find(')') != rest.npos) {
      steps.push_back({kName});
      rest.remove_prefix(rest.find(')') + 1);
      continue;
    }
    const bool is_escape =
        rest.size() > 1 && rest[0] == '\\' && (rest[1] == 'n' || !absl::ascii_isalnum(rest[1]));
    if (!is_escape && std::string_view("\\.^$*+?()[]{}|").find(rest[0]) != rest.npos) {
      return Unimplemented("the pattern ", pattern,
                           " is more than text, \\s* and the group 'name'");
    }
    if (steps.empty() || steps.back().kind != kLiteral) steps.push_back({kLiteral});
    steps.back().text += !is_escape ? rest[0] : rest[1] == 'n' ? '\n' : rest[1];
    rest.remove_prefix(is_escape ? 2 : 1);
  }
  return steps;
}

// `key` is "open" or "close". The result is empty if the field has no such anchor.
absl::StatusOr<std::vector<CallStep>> StepsOfAnchor(const Json& field, const std::string& key) {
  if (!field.contains(key)) return StepsOfPattern(TextMember(field, key + "_pattern"));
  const std::string text = TextMember(field, key);
  if (Trimmed(text).empty()) return Unimplemented("'", key, "' is not one marker");
  std::vector<CallStep> steps;
  if (key == "close" && IsSpace(text.front())) steps.push_back({kSpace});
  steps.push_back({kLiteral, std::string(Trimmed(text))});
  if (key == "open" && IsSpace(text.back())) steps.push_back({kSpace});
  return steps;
}

absl::StatusOr<ReasoningFormat> ReadReasoningField(const Json& field) {
  ReasoningFormat format;
  for (const auto& [key, marker] : {std::pair("open", &format.open), {"close", &format.close}}) {
    KVRELAY_ASSIGN_OR_RETURN(std::vector<CallStep> steps, StepsOfAnchor(field, key));
    std::erase_if(steps, [](const CallStep& step) { return step.kind == kSpace; });
    if (steps.size() == 1) *marker = Trimmed(steps.front().text);
    if (marker->empty()) return Unimplemented("'", key, "' is not one marker");
  }
  return format;
}

absl::StatusOr<CallStep> ReadBody(const Json& field, bool has_name) {
  const std::string content = TextMember(field, "content");
  const Json* given = FindMember(field, "content_args");
  const Json options = given ? *given : Json::object();
  if (content == "xml-inline" && has_name &&
      TextMember(options, "tag_pattern").starts_with("<parameter=")) {
    return CallStep{kXmlArguments};
  }
  if (content == "json" && options.empty()) {
    if (has_name) return CallStep{kJsonArguments};
    const Json* each = FindMember(field, "transform_each");
    return CallStep{each && *each == true ? kJsonCallList : kJsonCall, "arguments"};
  }
  const Json::json_pointer first("/string_delims/0/0");
  if (content == "json" && has_name && options.contains(first) && options.at(first).is_string()) {
    const std::string quote = options.at(first);
    if (!quote.empty() &&
        options.at("string_delims") == Json::array({Json::array({quote, quote})})) {
      return CallStep{kBareArguments, quote};
    }
  }
  return Unimplemented("the content '", content, "' with ", options.dump(), " is not supported");
}

absl::StatusOr<CallFormat> ReadCallsField(const Json& field) {
  KVRELAY_ASSIGN_OR_RETURN(std::vector<CallStep> steps, StepsOfAnchor(field, "open"));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<CallStep> close, StepsOfAnchor(field, "close"));
  const auto num_names = std::ranges::count(steps, kName, &CallStep::kind);
  if (steps.empty() || steps.front().kind != kLiteral || IsSpace(steps.front().text.front()) ||
      num_names > 1 || std::ranges::count(close, kName, &CallStep::kind) > 0) {
    return Unimplemented("a call must open with a marker, and name its tool before its arguments");
  }
  KVRELAY_ASSIGN_OR_RETURN(const CallStep body, ReadBody(field, num_names == 1));
  const bool is_xml = body.kind == kXmlArguments;
  if (is_xml && (close.empty() || close.front().kind != kLiteral)) {
    return Unimplemented("XML parameters must be followed by a marker");
  }
  // transformers' parsers allow white space around the content.
  steps.push_back({kSpace});
  steps.push_back(body);
  if (!is_xml && !close.empty()) steps.push_back({kSpace});
  steps.insert(steps.end(), close.begin(), close.end());
  return CallFormat{"response_template", {CallPattern{std::move(steps)}}};
}

absl::Status ReadField(const std::string& name, const Json& field, DeclaredFormats& formats) {
  if (name == "tool_calls") {
    KVRELAY_ASSIGN_OR_RETURN(formats.calls, ReadCallsField(field));
  } else if (name == "thinking" || name == "reasoning" || name == "reasoning_content") {
    KVRELAY_ASSIGN_OR_RETURN(formats.reasoning, ReadReasoningField(field));
  } else if (name != "content") {
    return Unimplemented("an answer has no such part");
  } else if (field.contains("open") || field.contains("open_pattern")) {
    return Unimplemented("content that has an opening marker is not supported");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DeclaredFormats> ReadResponseTemplate(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(const Json config, files.ReadOptionalObject("tokenizer_config.json"));
  DeclaredFormats formats;
  const Json* declared = FindMember(config, "response_template");
  if (declared == nullptr) return formats;
  const Json* version = FindMember(*declared, "version");
  const Json* fields = FindMember(*declared, "fields");
  if ((version && *version != 1) || !fields || !fields->is_object()) {
    return Unimplemented("it is not of version 1, or has no fields");
  }
  for (const auto& field : fields->items()) {
    KVRELAY_RETURN_IF_ERROR(Annotate(ReadField(field.key(), field.value(), formats), field.key()));
  }
  return formats;
}

}  // namespace kvrelay::chat
