#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <string>
#include <vector>

namespace kvrelay::load {

struct Cell {
  int line = 0;
  std::string text;
};

// A column of dates with times, or of seconds, as seconds after its first. Where the order of day
// and month would change the result and the column does not settle it, that is an error.
absl::StatusOr<std::vector<double>> ParseTimestamps(std::span<const Cell> cells);

}  // namespace kvrelay::load
