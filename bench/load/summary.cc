#include "bench/load/summary.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace kvrelay::load {
namespace {

// Collects get(record) over the requests that succeeded and have that value.
template <typename Get>
Distribution Over(const Run& run, Get get) {
  std::vector<double> values;
  for (const Record& record : run.records) {
    const std::optional<double> value = std::invoke(get, record);
    if (value && record.error_kind.empty()) values.push_back(*value);
  }
  return Distribution(std::move(values));
}

Distribution OverSplits(const Run& run, double ServerSplit::*part) {
  return Over(run, [part](const Record& record) {
    return record.split ? std::optional(*record.split.*part) : std::nullopt;
  });
}

int MaxOpen(const Run& run) {
  std::vector<std::pair<double, int>> changes;
  for (const Record& record : run.records) {
    changes.emplace_back(1e3 * record.start_s + record.lag_ms, 1);
    changes.emplace_back(1e3 * record.start_s + record.total_ms, -1);
  }
  std::ranges::sort(changes);
  int open = 0, most = 0;
  for (const auto& [time, change] : changes) most = std::max(most, open += change);
  return most;
}

}  // namespace

Distribution::Distribution(std::vector<double> values) : values_(std::move(values)) {
  std::ranges::sort(values_);
}

double Distribution::Mean() const {
  return values_.empty() ? NAN
                         : std::accumulate(values_.begin(), values_.end(), 0.0) /
                               static_cast<double>(values_.size());
}

double Distribution::Percentile(double percent) const {
  if (values_.empty()) return NAN;
  const double place = percent / 100 * static_cast<double>(values_.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values_[below], values_[std::min(below + 1, values_.size() - 1)],
                   place - static_cast<double>(below));
}

Summary::Summary(const Run& run)
    : max_open(MaxOpen(run)),
      first_token_ms(Over(run, &Record::first_token_ms)),
      per_token_ms(Over(run, &Record::per_token_ms)),
      total_ms(Over(run, &Record::total_ms)),
      queue_ms(OverSplits(run, &ServerSplit::queue_ms)),
      prefill_ms(OverSplits(run, &ServerSplit::prefill_ms)),
      transfer_ms(OverSplits(run, &ServerSplit::transfer_ms)) {
  std::vector<double> gaps, lags;
  for (const Record& record : run.records) {
    duration_s = std::max(duration_s, record.start_s + record.total_ms / 1e3);
    lags.push_back(record.lag_ms);
    if (!record.error_kind.empty()) {
      ErrorCount& error = errors[record.error_kind];
      if (error.count++ == 0) error.example = record.error;
      continue;
    }
    ++num_succeeded;
    gaps.insert(gaps.end(), record.gaps_ms.begin(), record.gaps_ms.end());
    num_prompt_tokens += record.num_prompt_tokens;
    num_output_tokens += record.num_output_tokens;
    num_cached_tokens += record.num_cached_tokens;
    num_remote_tokens += record.num_remote_tokens;
    kv_bytes += record.kv_bytes;
    num_fallbacks += record.fell_back ? 1 : 0;
    if (record.num_accepted_drafts)
      num_accepted_drafts = num_accepted_drafts.value_or(0) + *record.num_accepted_drafts;
  }
  gap_ms = Distribution(std::move(gaps));
  lag_ms = Distribution(std::move(lags));
}

double Summary::AcceptedDraftShare() const {
  if (!num_accepted_drafts || num_output_tokens == 0) return NAN;
  return static_cast<double>(*num_accepted_drafts) / static_cast<double>(num_output_tokens);
}

int CountWithin(const Run& run, const Limits& limits) {
  return static_cast<int>(std::ranges::count_if(run.records, [&](const Record& record) {
    return record.error_kind.empty() &&
           record.first_token_ms.value_or(INFINITY) <= limits.first_token_ms &&
           record.per_token_ms.value_or(0) <= limits.per_token_ms;
  }));
}

double Attainment(const Run& run, const Limits& limits) {
  return CountWithin(run, limits) / std::max(1.0, static_cast<double>(run.records.size()));
}

Goodput GoodputOf(std::span<const Run> runs, const Limits& limits) {
  Goodput goodput;
  for (const Run& run : runs) {
    if (Attainment(run, limits) < kGoodShare) return {goodput.rate, run.rate};
    goodput.rate = run.rate;
  }
  return goodput;
}

}  // namespace kvrelay::load
