#include "bench/load/sweep.h"

#include <algorithm>
#include <cmath>

#include "bench/load/summary.h"

namespace kvrelay::load {
namespace {

// Whether a lower rate would change nothing, because the requests hardly overlapped or all failed.
bool IsAtRest(const Run& run) {
  const Summary summary(run);
  const double mean_open = summary.PerSecond(summary.total_ms.Mean() / 1e3 * summary.num_succeeded);
  return summary.num_succeeded == 0 || mean_open < 0.1;
}

// Whether a higher rate would change nothing, because all requests were sent before any had ended.
bool IsOneBurst(const Run& run) { return Summary(run).max_open == std::ssize(run.records); }

}  // namespace

std::optional<double> NextRate(const Series& series, const Options& options, double first_rate) {
  const size_t num_runs = series.runs.size();
  if (!options.rates.empty())
    return num_runs < options.rates.size() ? std::optional(options.rates[num_runs]) : std::nullopt;
  if (num_runs == 0) return first_rate;
  if (std::ssize(series.runs) >= options.max_runs) return std::nullopt;

  // The widest gap is narrowed first, so that all sets of limits are equally precise at --max-runs.
  std::optional<double> next;
  double widest = 1 + options.precision;
  for (const Limits& limits : series.limits) {
    const auto [passing, failing] = GoodputOf(series.runs, limits);
    if (failing == 0 && !IsOneBurst(series.runs.back())) return 2 * passing;
    if (passing == 0 && !IsAtRest(series.runs.front())) return failing / 2;
    if (passing == 0 || failing / passing <= widest) continue;
    widest = failing / passing;
    next = std::sqrt(passing * failing);
  }
  return next;
}

}  // namespace kvrelay::load
