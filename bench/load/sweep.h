#pragma once

#include "bench/load/options.h"

namespace kvrelay::load {

// The rate that a sweep should run next, given its runs so far, or nothing when it is done. A
// search doubles or halves the rate until each set of limits has a passing and a failing one, and
// then narrows those. Every run counts for every set.
std::optional<double> NextRate(const Series& series, const Options& options, double first_rate);

}  // namespace kvrelay::load
