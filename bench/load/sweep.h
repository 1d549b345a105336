#pragma once

#include "bench/load/options.h"

namespace kvrelay::load {

// Returns the rate that a sweep should run next, or nullopt when it is done. The search doubles or
// halves the rate until each set of limits has a passing and a failing rate, and then bisects.
// Every run counts for every set.
std::optional<double> NextRate(const Series& series, const Options& options, double first_rate);

}  // namespace kvrelay::load
