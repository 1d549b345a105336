#include "bench/load/planner/fleet_sizing.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "bench/load/summary.h"
#include "kernels/mix.h"

namespace kvrelay::load {
namespace {

constexpr size_t kMinRequestsPerWorker = 100;
constexpr size_t kMaxRequests = 3000;
constexpr double kLowestRate = 1e-4;
constexpr double kHighestRate = 1e6;
constexpr double kRatePrecision = 0.02;
constexpr double kMaxFleetSize = 1e6;

}  // namespace

FleetSizer::FleetSizer(const Plan& plan, const WorkerSpeeds& speeds, Limits limits)
    : plan_(plan), speeds_(speeds), limits_(std::move(limits)) {}

// Repeats the requests, with other words, until there are enough.
Plan FleetSizer::PlanOf(size_t min_requests) const {
  const size_t num_own = plan_.requests.size();
  Plan plan = plan_;
  plan.requests.resize(std::clamp(num_own, min_requests, kMaxRequests));
  for (size_t i = num_own; i < plan.requests.size(); ++i) {
    PlannedRequest& request = plan.requests[i] = plan.requests[i - num_own];
    if (!request.follows) request.at_s += static_cast<double>(num_own) / plan.rate;
    for (Passage& passage : request.passages) passage.id = Mix(passage.id + 1);
  }
  return plan;
}

// The most requests a second that the fleet completes, with all of them waiting from the start.
double FleetSizer::CapacityOf(Arrangement arrangement) const {
  const Simulation flooded =
      Simulate(PlanOf(kMaxRequests), kHighestRate, speeds_, arrangement, limits_);
  return kMaxRequests / (flooded.seconds * std::max(flooded.prefill_busy, flooded.decode_busy));
}

// A rate above the capacity could pass in a run that ends before its queue has outgrown the limit
// on the first token. In a longer run, that limit would bind.
Prediction FleetSizer::Search(Arrangement arrangement) const {
  const Plan plan = PlanOf(kMinRequestsPerWorker * arrangement.size());
  Prediction prediction{.arrangement = arrangement, .first_token_binds = true};
  double passing = kLowestRate, failing = CapacityOf(arrangement);
  while (failing > passing * (1 + kRatePrecision)) {
    const double rate = std::sqrt(passing * failing);
    const Simulation result = Simulate(plan, rate, speeds_, arrangement, limits_);
    // Tolerates the rounding of a sum of equal shares.
    if (result.attainment >= kGoodShare - 1e-9) {
      prediction.goodput = passing = rate;
      prediction.at_goodput = result;
    } else {
      failing = rate;
      prediction.first_token_binds = result.late_first_tokens >= result.slow_streams;
    }
  }
  return prediction;
}

Prediction FleetSizer::Predict(Arrangement arrangement) const {
  if (arrangement.size() <= kMaxSimulatedWorkers) return Search(arrangement);
  Arrangement part{0, kMaxSimulatedWorkers};
  if (arrangement.num_prefill > 0) {
    const double share = 1.0 * arrangement.num_prefill / arrangement.size();
    part.num_prefill =
        std::clamp<int>(std::lround(share * kMaxSimulatedWorkers), 1, kMaxSimulatedWorkers - 1);
    part.num_decode -= part.num_prefill;
  }
  double num_copies = 1.0 * arrangement.num_decode / part.num_decode;
  if (part.num_prefill > 0) {
    num_copies = std::min(num_copies, 1.0 * arrangement.num_prefill / part.num_prefill);
  }
  Prediction prediction = Search(part);
  prediction.arrangement = arrangement;
  prediction.goodput *= num_copies;
  return prediction;
}

Prediction FleetSizer::BestOfSize(int num_workers, bool is_split) const {
  if (!is_split) return Search({0, num_workers});
  Prediction best = Search({1, num_workers - 1});
  for (int num_prefill = 2; num_prefill < num_workers; ++num_prefill) {
    const Prediction next = Search({num_prefill, num_workers - num_prefill});
    if (next.goodput < best.goodput * (1 - 10 * kRatePrecision)) break;  // It is past the peak.
    if (next.goodput > best.goodput) best = next;
  }
  return best;
}

std::optional<Prediction> FleetSizer::Smallest(double rate, bool is_split) const {
  Prediction best = BestOfSize(kMaxSimulatedWorkers, is_split);
  if (best.goodput * kMaxFleetSize < rate * kMaxSimulatedWorkers) return std::nullopt;
  if (const double num_copies = rate / best.goodput; num_copies > 1) {
    for (int* count : {&best.arrangement.num_prefill, &best.arrangement.num_decode}) {
      *count = static_cast<int>(std::ceil(*count * num_copies));
    }
    return Predict(best.arrangement);
  }
  for (int too_few = is_split ? 1 : 0; best.arrangement.size() - too_few > 1;) {
    const Prediction middle = BestOfSize((too_few + best.arrangement.size()) / 2, is_split);
    if (middle.goodput >= rate) {
      best = middle;
    } else {
      too_few = middle.arrangement.size();
    }
  }
  return best;
}

}  // namespace kvrelay::load
