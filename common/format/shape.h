#pragma once

#include <absl/strings/str_join.h>

#include <cstdint>
#include <string>
#include <vector>

namespace kvrelay {

// The extent of each dimension of a tensor, outermost first.
using Shape = std::vector<int64_t>;

// Returns text such as "[3, 4]".
inline std::string FormatShape(const Shape& shape) {
  return "[" + absl::StrJoin(shape, ", ") + "]";
}

}  // namespace kvrelay
