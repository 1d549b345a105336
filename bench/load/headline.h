#pragma once

#include <span>
#include <string>
#include <vector>

#include "bench/load/record.h"

namespace kvrelay::load {

// The lines that a report leads with: for each series its result, the model and the machine, and
// the role that was busiest.
std::vector<std::string> HeadlinesOf(std::span<const Series> report);

// The shares of a run's time in which any request awaited its first token, and any was streaming.
struct BusyShares {
  double prefill = 0;
  double decode = 0;
};
BusyShares BusySharesOf(const Run& run);

// Describes this machine if `target` is on it, and otherwise names the target.
std::string DescribeMachine(const std::string& target);

}  // namespace kvrelay::load
