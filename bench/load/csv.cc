#include "bench/load/csv.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"

namespace kvrelay::load {

std::vector<std::string> SplitLines(std::string_view text) {
  return absl::StrSplit(absl::StrReplaceAll(Cat(text), {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
}

std::vector<std::string> SplitCells(std::string_view line, char delimiter) {
  std::vector<std::string> cells(1);
  bool is_quoted = false;
  for (const char c : line) {
    if (c == '"') {
      is_quoted = !is_quoted;
    } else if (c == delimiter && !is_quoted) {
      cells.emplace_back();
    } else {
      cells.back() += c;
    }
  }
  for (std::string& cell : cells) {
    absl::StrReplaceAll({{"\u00A0", " "}, {"\u202F", " "}}, &cell);
    absl::StripAsciiWhitespace(&cell);
  }
  return cells;
}

std::string TextCell(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  const bool is_risky =
      first != text.npos && std::string_view("=+-@\t\r\n").find(text[first]) != text.npos;
  return Cat("\"", is_risky ? "'" : "", absl::StrReplaceAll(Cat(text), {{"\"", "\"\""}}), "\"");
}

std::string PlainName(std::string_view name) {
  std::string plain;
  for (const char c : name) {
    if (absl::ascii_isalnum(c)) plain += absl::ascii_tolower(c);
  }
  return plain;
}

}  // namespace kvrelay::load
