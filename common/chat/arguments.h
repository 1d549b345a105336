// Turns the whole body of a call into a JSON object. Each reader returns nothing if it is
// malformed.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/text/template/chat.h"

namespace kvrelay::chat {

// What a schema says about a parameter, for formats in which 7 and "7" look the same.
struct ParameterType {
  std::vector<std::string> names;  // JSON Schema's. Empty if the schema does not tell.
  bool is_enum = false;
  std::set<std::string, std::less<>> strings;  // Those that `enum` or `const` lists.
};

struct ParameterTypes {
  std::map<std::string, ParameterType, std::less<>> named;
  ParameterType others;

  const ParameterType& Of(std::string_view name) const {
    const auto found = named.find(name);
    return found == named.end() ? others : found->second;
  }
};

ParameterTypes ParameterTypesOf(const Tool& tool);

bool IsJsonObject(std::string_view text);

// Reads one call or a list of them. The arguments keep the model's own text.
std::optional<std::vector<ToolCall>> ReadJsonCalls(std::string_view text);

std::optional<std::string> ReadXmlArguments(std::string_view text, const ParameterTypes& types);

// `marked` and `quote` are marked text.
std::optional<std::string> ReadBareArguments(std::string_view marked, std::string_view quote,
                                             const ParameterTypes& types);

}  // namespace kvrelay::chat
