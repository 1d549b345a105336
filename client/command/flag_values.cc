#include "client/command/flag_values.h"

#include <absl/strings/str_split.h>

#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::command {

FlagSetter Append(std::vector<std::string>& target) {
  return [&target](const std::string& value) { return Store(target.emplace_back())(value); };
}

absl::StatusOr<std::vector<Token>> ParseTokenIds(std::string_view text, const char* what) {
  const std::vector<std::string> words =
      absl::StrSplit(std::string(text), absl::ByAnyChar(", \t\r\n[]"), absl::SkipEmpty());
  std::vector<Token> ids;
  for (const std::string& word : words) {
    const Token id = ParseNumber<Token>(word).value_or(-1);
    if (id < 0) return InvalidArgument("\"", word, "\" is not ", what);
    ids.push_back(id);
  }
  return ids;
}

}  // namespace kvrelay::command
