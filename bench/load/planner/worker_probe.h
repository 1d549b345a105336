#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "bench/load/planner/fleet_model.h"
#include "bench/load/target.h"

namespace kvrelay::load {

struct Probe {
  WorkerSpeeds speeds;
  // Empty, or says which role was not measured and was taken to be as fast as the other.
  std::string assumption;
};

// Times a few dozen requests on the decode worker at --target, and a few hand-offs on the prefill
// worker at --prefill or else on the target's own. Both must be idle.
absl::StatusOr<Probe> ProbeWorkers(const Options& options, const Plan& plan, Target& target);

}  // namespace kvrelay::load
