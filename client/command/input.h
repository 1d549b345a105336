// Reading the text and numbers that users type.
#pragma once

#include <absl/status/statusor.h>

#include <charconv>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "common/base/status.h"
#include "common/base/token.h"

namespace kvrelay::command {

// An error names the first bad byte.
absl::Status CheckUtf8(std::string_view text);

// UTF-8, less a byte order mark, from UTF-8 or from UTF-16 with a mark. Refuses anything else.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// The decoded contents of a file, or of standard input for "-".
absl::StatusOr<std::string> ReadPromptFile(const std::string& path);

// Reads "1,2,3", "1 2 3" or "[1, 2, 3]". An error says that a word is not `what`.
absl::StatusOr<std::vector<Token>> ParseTokenIds(std::string_view text,
                                                 const char* what = "a token id");

// Decimal, finite, and within the range of `Number`.
template <typename Number>
absl::StatusOr<Number> ParseNumber(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const bool has_plus = text.starts_with('+') && !text.starts_with("+-");
  const auto [rest, error] = std::from_chars(text.data() + has_plus, end, value);
  if (error == std::errc() && rest == end && std::isfinite(value)) return value;
  if (std::is_floating_point_v<Number>) return InvalidArgument("\"", text, "\" is not a number");
  return InvalidArgument("\"", text, "\" is not a whole number from ",
                         std::numeric_limits<Number>::min(), " to ",
                         std::numeric_limits<Number>::max());
}

}  // namespace kvrelay::command
