#include "common/base/traceparent.h"

#include <algorithm>

namespace kvrelay {
namespace {

// The version, the trace, the parent and the flags.
constexpr std::string_view kShape = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";

bool IsZero(std::string_view digits) { return digits.find_first_not_of('0') == digits.npos; }

}  // namespace

std::string ValidTraceparent(std::string_view header) {
  const std::string_view known = header.substr(0, kShape.size());
  const auto fits = [](char c, char shape) {
    return shape == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  };
  if (!std::ranges::equal(known, kShape, fits) || known.starts_with("ff")) return "";
  if (IsZero(TraceIdOf(known)) || IsZero(known.substr(36, 16))) return "";
  // Only a later version may have more fields.
  if (header.size() > known.size() && (known.starts_with("00") || header[known.size()] != '-'))
    return "";
  return "00" + std::string(known.substr(2));
}

std::string_view TraceIdOf(std::string_view traceparent) {
  return traceparent.empty() ? traceparent : traceparent.substr(3, 32);
}

}  // namespace kvrelay
