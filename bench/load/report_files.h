// Reports for programs: JSON, which `compare` and --verify read back, and CSV.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

std::string AsJson(std::span<const Series> report);
std::string AsCsv(std::span<const Series> report);

// Every series of the result has limits, and runs that have records.
absl::StatusOr<std::vector<Series>> ReadReport(const std::string& path);

}  // namespace kvrelay::load
