// Two ways to look for a history in which a SimulatedFleet breaks a rule.
#pragma once

#include <cstdint>
#include <string>

#include "tests/decode_service/migration/simulated_fleet.h"

namespace kvrelay::test {

struct SearchResult {
  // Empty, or the broken rule followed by the moves that lead there, one on each line.
  std::string failure;
  int64_t num_states = 0;
};

// Checks every state within the bounds, and that the fleet recovers from each. The search is
// breadth-first, so a failure comes with a shortest history.
SearchResult SearchAllHistories(const FleetBounds& bounds, Machine machine);

// Makes the same checks along one random history for each seed below `num_seeds`.
SearchResult SearchRandomHistories(const FleetBounds& bounds, Machine machine, int num_seeds);

}  // namespace kvrelay::test
