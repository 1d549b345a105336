#include "common/grammar/translate/ebnf.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstdint>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

std::string EbnfEscape(char32_t c) {
  return Cat("\\U", absl::Hex(static_cast<uint32_t>(c), absl::kZeroPad8));
}

}  // namespace

std::u32string ToCodePoints(std::string_view utf8) {
  std::u32string result;
  while (!utf8.empty()) {
    const std::string_view character = FirstCharacter(utf8);
    result += CodePointOf(character);
    utf8.remove_prefix(character.size());
  }
  return result;
}

CodePointRanges ComplementOf(CodePointRanges ranges) {
  std::sort(ranges.begin(), ranges.end());
  CodePointRanges result;
  char32_t next = 0;
  for (const auto& [first, last] : ranges) {
    if (first > next) result.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kMaxCodePoint) result.emplace_back(next, kMaxCodePoint);
  return result;
}

std::string EbnfLiteral(std::string_view utf8) {
  std::string result = "\"";
  for (const char32_t c : ToCodePoints(utf8)) {
    result += c < ' ' || c == '"' || c == '\\' ? EbnfEscape(c) : ToUtf8(c);
  }
  return result + '"';
}

std::string EbnfClass(const CodePointRanges& ranges) {
  if (ranges.empty()) return "";
  std::string result = "[";
  for (const auto& [first, last] : ranges) result += Cat(EbnfEscape(first), "-", EbnfEscape(last));
  return result + ']';
}

std::string EbnfRules::NewName() { return Cat("r", num_names_++); }

void EbnfRules::Define(std::string_view name, std::string_view body) {
  text_ += Cat(name, " ::= ", body, "\n");
}

std::string EbnfRules::AnyOf(std::vector<std::string> alternatives) {
  std::erase(alternatives, "");
  if (alternatives.empty()) return "";
  const auto [entry, is_new] = name_of_body_.try_emplace(absl::StrJoin(alternatives, " | "));
  if (is_new) {
    entry->second = NewName();
    Define(entry->second, entry->first);
  }
  return entry->second;
}

}  // namespace kvrelay
