#include "common/chat/arguments.h"

#include <algorithm>
#include <utility>

#include "common/base/json.h"
#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/chat/markers.h"

namespace kvrelay::chat {
namespace {

std::string TypeNameOf(const Json& value) {
  return value.is_number() ? "number" : value.type_name();
}

// `budget` bounds the work, since references can form cycles.
void CollectTypes(const Json& root, const Json& schema, int& budget, ParameterType& type) {
  if (--budget < 0) return;
  const auto add = [&](std::string name) {
    if (name == "integer") name = "number";
    if (std::ranges::count(type.names, name) == 0) type.names.push_back(std::move(name));
  };
  // Iterating over a value that is no list yields that value.
  const auto each = [&](const char* key, const auto& visit) {
    const Json* member = FindMember(schema, key);
    if (member == nullptr) return;
    for (auto item = member->begin(); item != member->end() && budget > 0; ++item, --budget)
      visit(*item);
  };
  each("type", [&](const Json& name) { add(name.is_string() ? name.get<std::string>() : ""); });
  if (const Json* value = FindMember(schema, "const")) add(TypeNameOf(*value));
  type.is_enum |= schema.contains("enum") || schema.contains("const");
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    each(key, [&](const Json& option) { CollectTypes(root, option, budget, type); });
  }
  each("$ref", [&](const Json& reference) {
    const std::string path = reference.is_string() ? reference.get<std::string>() : "";
    for (const char* section : {"$defs", "definitions"}) {
      const std::string prefix = Cat("#/", section, "/");
      const Json* all = path.starts_with(prefix) ? FindMember(root, section) : nullptr;
      const Json* target = all ? FindMember(*all, path.substr(prefix.size())) : nullptr;
      if (target) CollectTypes(root, *target, budget, type);
    }
  });
  each("enum", [&](const Json& value) { add(TypeNameOf(value)); });
}

// Templates print constants as Python does, and so models write them that way too.
std::string_view WithJsonConstants(std::string_view word) {
  if (word == "True") return "true";
  if (word == "False") return "false";
  return word == "None" ? "null" : word;
}

// The parser stops at a zero byte and skips a byte order mark, which a client's would not.
absl::StatusOr<Json> ParseExactJson(std::string_view text) {
  if (text.find('\0') != text.npos || text.starts_with("\xEF")) return InvalidArgument("not JSON");
  return ParseJson(text);
}

// Returns `text` as JSON of a type that the parameter takes, or else as a string.
std::string TypedValue(std::string_view text, const ParameterType& type) {
  const std::string_view word = WithJsonConstants(Trimmed(text));
  const absl::StatusOr<Json> value = ParseExactJson(word);
  if (value.ok() && !value->is_string() &&
      (type.names.empty() || std::ranges::count(type.names, TypeNameOf(*value)) > 0)) {
    return std::string(word);
  }
  return JsonString(type.is_enum ? Trimmed(text) : text);
}

ParameterType TypeOf(const ParameterTypes& types, std::string_view key) {
  const auto found = types.find(key);
  return found == types.end() ? ParameterType() : found->second;
}

// Returns the items of a valid JSON list, or the keys and values of an object in turn.
std::vector<std::string_view> SplitJson(std::string_view text) {
  std::vector<std::string_view> pieces;
  size_t begin = 1;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '"') in_string = !in_string;
    if (byte == '\\') ++i;
    if (in_string) continue;
    if (byte == '{' || byte == '[') ++depth;
    if (byte == '}' || byte == ']') --depth;
    if (depth == 0 || (depth == 1 && (byte == ',' || byte == ':'))) {
      pieces.push_back(Trimmed(text.substr(begin, i - begin)));
      begin = i + 1;
    }
  }
  return pieces;
}

std::optional<ToolCall> ReadJsonCall(std::string_view text) {
  if (!text.starts_with('{')) return std::nullopt;
  const auto string_of = [](std::string_view json) {
    return json.starts_with('"') ? ParseJson(json)->get<std::string>() : std::string(json);
  };
  ToolCall call{.arguments = "{}"};
  const std::vector<std::string_view> pieces = SplitJson(text);
  for (size_t i = 0; i + 1 < pieces.size(); i += 2) {
    const std::string key = string_of(pieces[i]);
    if (key == "name") {
      call.name = string_of(pieces[i + 1]);
    } else if (key == "arguments" || key == "parameters") {
      call.arguments = string_of(pieces[i + 1]);
    } else if (key != "id" && key != "type") {
      return std::nullopt;  // Taking this for a call would lose the member.
    }
  }
  if (!IsJsonObject(call.arguments)) return std::nullopt;
  return call;
}

// Removes a quoted string, a word or a punctuation mark from the start of `rest`.
struct BarePiece {
  std::string text;
  bool is_quoted = false;
  bool is_punctuation = false;
};

std::optional<BarePiece> TakeBarePiece(std::string_view& rest, std::string_view quote) {
  if (rest.starts_with(quote)) {
    const size_t end = rest.find(quote, quote.size());
    if (end == rest.npos) return std::nullopt;
    BarePiece piece{Unmarked(rest.substr(quote.size(), end - quote.size())), true};
    rest.remove_prefix(end + quote.size());
    return piece;
  }
  const size_t end = std::min(rest.find_first_of("{}[],:"), rest.size());
  const std::string_view text = rest.substr(0, std::max<size_t>(end, 1));
  rest.remove_prefix(text.size());
  return BarePiece{Unmarked(Trimmed(text)), false, end == 0};
}

}  // namespace

ParameterTypes ParameterTypesOf(const Tool& tool) {
  ParameterTypes types;
  const Json schema = ParseJson(tool.parameters_json).value_or(Json());
  const Json* properties = FindMember(schema, "properties");
  if (properties == nullptr || !properties->is_object()) return types;
  for (const auto& property : properties->items()) {
    int budget = 128;
    CollectTypes(schema, property.value(), budget, types[property.key()]);
  }
  return types;
}

bool IsJsonObject(std::string_view text) {
  const absl::StatusOr<Json> value = ParseExactJson(text);
  return value.ok() && value->is_object();
}

std::optional<std::vector<ToolCall>> ReadJsonCalls(std::string_view text) {
  if (!ParseExactJson(text).ok()) return std::nullopt;
  std::vector<ToolCall> calls;
  for (const std::string_view item : text.starts_with('[') ? SplitJson(text) : std::vector{text}) {
    std::optional<ToolCall> call = ReadJsonCall(item);
    if (!call) return std::nullopt;
    calls.push_back(*std::move(call));
  }
  return calls;
}

std::optional<std::string> ReadXmlArguments(std::string_view text, const ParameterTypes& types) {
  constexpr std::string_view kOpen = "<parameter=";
  constexpr std::string_view kClose = "</parameter>";
  std::string members;
  for (text = Trimmed(text); !text.empty();) {
    const size_t key_end = text.find('>');
    if (!text.starts_with(kOpen) || key_end == text.npos) return std::nullopt;
    // Values are not escaped, so a closing tag counts only before another parameter or the end.
    size_t end = key_end;
    std::string_view rest;
    do {
      end = text.find(kClose, end + 1);
      if (end == text.npos) return std::nullopt;
      rest = Trimmed(text.substr(end + kClose.size()));
    } while (!rest.empty() && !rest.starts_with(kOpen));
    const std::string_view key = text.substr(kOpen.size(), key_end - kOpen.size());
    std::string_view value = text.substr(key_end + 1, end - key_end - 1);
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    members += Cat(members.empty() ? "" : ", ", JsonString(key), ": ",
                   TypedValue(value, TypeOf(types, key)));
    text = rest;
  }
  return Cat("{", members, "}");
}

std::optional<std::string> ReadBareArguments(std::string_view marked, std::string_view quote,
                                             const ParameterTypes& types) {
  std::string json;
  ParameterType type;  // Of the parameter that is being read.
  int depth = 0;
  while (!(marked = Trimmed(marked)).empty()) {
    const std::optional<BarePiece> piece = TakeBarePiece(marked, quote);
    if (!piece) return std::nullopt;
    const std::string& text = piece->text;
    if (piece->is_punctuation) {
      depth += (text == "{" || text == "[") - (text == "}" || text == "]");
      json += text == "," || text == ":" ? text + " " : text;
    } else if (Trimmed(marked).starts_with(':')) {
      if (depth == 1) type = TypeOf(types, text);
      json += JsonString(text);
    } else if (depth == 1 && !type.names.empty() && std::ranges::count(type.names, "string") == 0) {
      json += piece->is_quoted ? TypedValue(text, type) : std::string(WithJsonConstants(text));
    } else if (piece->is_quoted) {
      json += JsonString(text);
    } else if (depth == 1 && WithJsonConstants(text) != "null") {
      json += TypedValue(text, type);
    } else {
      json += WithJsonConstants(text);
    }
  }
  if (!IsJsonObject(json)) return std::nullopt;
  return json;
}

}  // namespace kvrelay::chat
