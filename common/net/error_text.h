#pragma once

#include <string>
#include <string_view>

#include "common/base/utf8.h"

namespace kvrelay {

// Makes an error message short and valid UTF-8, for a reply over gRPC or HTTP. A message may quote
// the caller's input, and gRPC clients refuse trailers that exceed 8 KiB once escaped.
inline std::string ErrorText(std::string_view message) {
  constexpr size_t kMaxBytes = 2000;
  return ToValidUtf8(message.substr(0, kMaxBytes));
}

}  // namespace kvrelay
