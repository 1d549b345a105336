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

// Parses a column of dates with times, or of seconds, into seconds after its first cell. It is an
// error if the order of day and month matters and the column does not settle it.
absl::StatusOr<std::vector<double>> ParseTimestamps(std::span<const Cell> cells);

}  // namespace kvrelay::load
