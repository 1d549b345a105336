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

// The part of `root` that a schema's $ref points to, or null.
const Json* TargetOf(const Json& root, const Json& schema) {
  constexpr size_t kMaxReferenceBytes = 512;
  const Json* const reference = FindMember(schema, "$ref");
  if (reference == nullptr || !reference->is_string()) return nullptr;
  const auto& uri = reference->get_ref<const std::string&>();
  if (!uri.starts_with('#') || uri.size() > kMaxReferenceBytes) return nullptr;
  try {
    return &root.at(Json::json_pointer(uri.substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// `schema`, and those that it refers to or combines. Their number is bounded, since references can
// form cycles.
std::vector<const Json*> PartsOf(const Json& root, const Json& schema) {
  constexpr size_t kMaxParts = 64;
  std::vector<const Json*> parts = {&schema};
  for (size_t i = 0; i < parts.size() && parts.size() < kMaxParts; ++i) {
    if (const Json* const target = TargetOf(root, *parts[i])) parts.push_back(target);
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      const Json* const options = FindMember(*parts[i], key);
      if (options == nullptr || !options->is_array()) continue;
      for (size_t j = 0; j < options->size() && parts.size() < kMaxParts; ++j) {
        parts.push_back(&(*options)[j]);
      }
    }
  }
  return parts;
}

// `budget` bounds the listed values that are read for one tool, since many parameters can refer to
// one long list.
void CollectTypes(const Json& root, const Json& schema, int64_t& budget, ParameterType& type) {
  const auto add_name = [&](std::string name) {
    if (name == "integer") name = "number";
    if (std::ranges::count(type.names, name) == 0) type.names.push_back(std::move(name));
  };
  const auto add_value = [&](const Json& value) {
    type.is_enum = true;
    add_name(TypeNameOf(value));
    if (!value.is_string()) return;
    const auto& text = value.get_ref<const std::string&>();
    if ((budget -= std::ssize(text)) > 0) type.strings.insert(text);
  };
  for (const Json* const part : PartsOf(root, schema)) {
    if (const Json* const names = FindMember(*part, "type")) {
      // Iterating over a value that is no list yields that value.
      for (const char* name :
           {"string", "number", "integer", "boolean", "null", "array", "object"}) {
        if (names->size() <= 7 && std::find(names->begin(), names->end(), name) != names->end()) {
          add_name(name);
        }
      }
      const Json* const nullable = FindMember(*part, "nullable");
      if (nullable != nullptr && *nullable == true) add_name("null");
    }
    if (const Json* const value = FindMember(*part, "const")) add_value(*value);
    const Json* const values = FindMember(*part, "enum");
    if (values == nullptr) continue;
    for (auto value = values->begin(); value != values->end() && --budget > 0; ++value) {
      add_value(*value);
    }
  }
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
  if (type.strings.contains(text)) return JsonString(text);
  const std::string_view word = WithJsonConstants(Trimmed(text));
  const absl::StatusOr<Json> value = ParseExactJson(word);
  if (value.ok() && !value->is_string() &&
      (type.names.empty() || std::ranges::count(type.names, TypeNameOf(*value)) > 0)) {
    return std::string(word);
  }
  return JsonString(type.is_enum ? Trimmed(text) : text);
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
  int64_t budget = 8 * std::ssize(tool.parameters_json);
  for (const Json* const part : PartsOf(schema, schema)) {
    if (const Json* const others = FindMember(*part, "additionalProperties")) {
      CollectTypes(schema, *others, budget, types.others);
    }
    const Json* const properties = FindMember(*part, "properties");
    if (properties == nullptr || !properties->is_object()) continue;
    for (auto each = properties->begin(); each != properties->end() && --budget > 0; ++each) {
      CollectTypes(schema, each.value(), budget, types.named[each.key()]);
    }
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
    members +=
        Cat(members.empty() ? "" : ", ", JsonString(key), ": ", TypedValue(value, types.Of(key)));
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
      if (depth == 1) type = types.Of(text);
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
