#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "bench/load/options.h"

namespace kvrelay::load {

struct FleetReport {
  std::string text;
  std::string json;
};

// Runs `kvrelay-load plan`: measures the workers, and predicts the fleets that the traffic needs.
absl::StatusOr<FleetReport> PlanFleet(const Options& options);

}  // namespace kvrelay::load
