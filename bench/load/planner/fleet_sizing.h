// Finds the goodput of a fleet, and the smallest fleet for a rate, by simulation.
#pragma once

#include <optional>

#include "bench/load/planner/fleet_model.h"

namespace kvrelay::load {

struct Prediction {
  Arrangement arrangement;
  double goodput = 0;  // It is 0 if the limits are missed even at rest.
  // Which limit is missed more often just above the goodput.
  bool first_token_binds = false;
  Simulation at_goodput;
};

// `plan` must have an open loop. It and `speeds` must outlive the sizer.
class FleetSizer {
 public:
  // A larger fleet is taken to be so many copies of a smaller one, with about its mix of roles.
  // That errs on the safe side, as a large fleet evens out bursts better.
  static constexpr int kMaxSimulatedWorkers = 12;

  FleetSizer(const Plan& plan, const WorkerSpeeds& speeds, Limits limits);

  Prediction Predict(Arrangement arrangement) const;
  // The smallest fleet of that kind whose goodput reaches `rate`. It is nullopt if none does.
  std::optional<Prediction> Smallest(double rate, bool is_split) const;

 private:
  Prediction Search(Arrangement arrangement) const;
  double CapacityOf(Arrangement arrangement) const;
  Plan PlanOf(size_t min_requests) const;
  Prediction BestOfSize(int num_workers, bool is_split) const;

  const Plan& plan_;
  const WorkerSpeeds& speeds_;
  const Limits limits_;
};

}  // namespace kvrelay::load
