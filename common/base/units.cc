#include "common/base/units.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <charconv>
#include <cmath>

#include "common/base/status.h"

namespace kvrelay {

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const auto invalid = [&] {
    return InvalidArgument("\"", text, "\" is not a size; write it like 512MiB or 2GB");
  };
  double value = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc()) return invalid();

  std::string unit =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(std::string(rest, text.end())));
  if (unit.ends_with('b')) unit.pop_back();
  if (!unit.empty()) {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const bool binary = unit.substr(1) == "i";
    if (power == std::string_view::npos || (unit.size() > 1 && !binary)) return invalid();
    value *= std::pow(binary ? 1024.0 : 1000.0, power + 1);
  }
  if (!(value >= 0 && value < 0x1p62)) return invalid();
  return static_cast<int64_t>(value);
}

std::string FormatBytes(int64_t size_bytes) {
  if (size_bytes < 1024) return Cat(size_bytes, " B");
  double value = static_cast<double>(size_bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; value /= 1024) ++prefix;
  return absl::StrFormat("%.1f %ciB", value, *prefix);
}

}  // namespace kvrelay
