// Reports for programs: JSON, which `compare` and --verify read back, and CSV.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

std::string AsJson(std::span<const Series> report);
std::string AsCsv(std::span<const Series> report);

// Reads what AsJson() wrote. Every series in the result has limits and runs, and every run has
// records.
absl::StatusOr<std::vector<Series>> ReadReport(const std::string& path);

}  // namespace kvrelay::load
