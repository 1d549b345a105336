// Reading the files that users bring. An error names the line and the cause.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "bench/load/plan.h"

namespace kvrelay::load {

// An Azure or a Mooncake trace, in the order of its times, which count from the first.
absl::StatusOr<std::vector<PlannedRequest>> ParseTrace(std::string_view text);

// A user's own prompts. `max_tokens` is 0 where a line gives none.
absl::StatusOr<std::vector<PlannedRequest>> ParsePrompts(std::string_view text);

}  // namespace kvrelay::load
