#pragma once

#include <absl/status/status.h>

#include "common/model/planned_decoder.h"

namespace kvrelay {

inline constexpr int kMaxRanks = 16;

// Refuses a number of ranks among which the weights cannot be divided, once they are in `format`.
// The message gives the cause, and the numbers that would do.
absl::Status CheckCuts(const PlannedDecoder& planned, WeightFormat format, int num_ranks);

}  // namespace kvrelay
