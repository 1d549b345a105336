// The W3C Trace Context header, which workers log and pass on unchanged.
#pragma once

#include <string>
#include <string_view>

namespace kvrelay {

inline constexpr char kTraceparent[] = "traceparent";

// `header` if it is valid, and otherwise nothing: the standard has a bad one ignored.
std::string ValidTraceparent(std::string_view header);

// Of a valid one. Empty if that is.
std::string_view TraceIdOf(std::string_view traceparent);

}  // namespace kvrelay
