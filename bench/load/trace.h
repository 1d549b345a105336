// Reading the files that users bring. An error names the line and the cause.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "bench/load/plan.h"

namespace kvrelay::load {

// Parses an Azure or a Mooncake trace. The requests are sorted by time, which counts from the
// first.
absl::StatusOr<std::vector<PlannedRequest>> ParseTrace(std::string_view text);

// Parses a user's own prompts. `max_tokens` is 0 where a line gives none.
absl::StatusOr<std::vector<PlannedRequest>> ParsePrompts(std::string_view text);

}  // namespace kvrelay::load
