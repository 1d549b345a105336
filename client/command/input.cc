#include "client/command/input.h"

#include <absl/strings/str_split.h>
#include <utf8proc.h>

#include <iostream>
#include <sstream>

#include "common/base/file.h"

namespace kvrelay::command {
namespace {

absl::StatusOr<std::string> FromUtf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) return InvalidArgument("UTF-16 text ends in half a character");
  const auto unit_at = [&](size_t at) -> int32_t {
    if (at >= bytes.size()) return 0;
    const uint8_t first = bytes[at];
    const uint8_t second = bytes[at + 1];
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t at = 2; at < bytes.size(); at += 2) {
    int32_t code = unit_at(at);
    if ((code & 0xFC00) == 0xD800 && (unit_at(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit_at(at) & 0x3FF));
    }
    if (!utf8proc_codepoint_valid(code)) return InvalidArgument("not valid UTF-16 at byte ", at);
    uint8_t encoded[4];
    text.append(encoded, encoded + utf8proc_encode_char(code, encoded));
  }
  return text;
}

}  // namespace

absl::Status CheckUtf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  for (ptrdiff_t at = 0; at < std::ssize(text);) {
    int32_t code = 0;
    const ptrdiff_t length = utf8proc_iterate(bytes + at, std::ssize(text) - at, &code);
    if (length < 0) return InvalidArgument("not valid UTF-8 at byte ", at, "; convert it to UTF-8");
    at += length;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  std::string text;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    KVRELAY_ASSIGN_OR_RETURN(text, FromUtf16(bytes, /*big_endian=*/bytes[0] == '\xFE'));
  } else {
    KVRELAY_RETURN_IF_ERROR(CheckUtf8(bytes));
    text = bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  }
  if (text.find('\0') != std::string::npos) {
    return InvalidArgument("has zero bytes, as UTF-16, UTF-32 and binary data do; use UTF-8 text");
  }
  return text;
}

absl::StatusOr<std::string> ReadPromptFile(const std::string& path) {
  std::string bytes;
  if (path == "-") {
    std::ostringstream input;
    input << std::cin.rdbuf();
    bytes = std::move(input).str();
  } else {
    KVRELAY_ASSIGN_OR_RETURN(bytes, ReadFile(path));
  }
  absl::StatusOr<std::string> text = DecodeText(bytes);
  if (!text.ok()) return Annotate(text.status(), path == "-" ? "standard input" : path);
  return text;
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
