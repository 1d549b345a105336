#pragma once

#include <string>
#include <string_view>

#include "common/base/utf8.h"

namespace kvrelay {

// An error's message as a caller gets it, over gRPC and HTTP alike: short and valid UTF-8. It may
// quote the caller's input, and gRPC's clients refuse trailers over 8 KiB once escaped.
inline std::string ErrorText(std::string_view message) {
  constexpr size_t kMaxBytes = 2000;
  return ToValidUtf8(message.substr(0, kMaxBytes));
}

}  // namespace kvrelay
