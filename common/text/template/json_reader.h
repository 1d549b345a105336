#pragma once

#include <absl/status/statusor.h>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

// Parses JSON into a value that `runtime` owns, with keys in the order written. Its strings count
// as the client's. Refuses nesting past kMaxJsonDepth, and integers that do not fit in 64 bits.
absl::StatusOr<Value> ReadJson(Runtime& runtime, std::string_view text);

}  // namespace kvrelay::jinja
