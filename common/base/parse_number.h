#pragma once

#include <absl/status/statusor.h>

#include <charconv>
#include <cmath>
#include <limits>
#include <string_view>
#include <type_traits>

#include "common/base/status.h"

namespace kvrelay {

// Reads a decimal number, which must be finite and within the range of `Number`.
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

}  // namespace kvrelay
