// The statistics of runs.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

// The share of requests that must meet the limits for a rate to count as goodput.
inline constexpr double kGoodShare = 0.9;

class Distribution {
 public:
  explicit Distribution(std::vector<double> values = {});

  std::span<const double> sorted() const { return values_; }
  // Both are NaN if there are no values. A percentile interpolates between its two neighbours.
  double Mean() const;
  double Percentile(double percent) const;

 private:
  std::vector<double> values_;
};

struct ErrorCount {
  int count = 0;
  std::string example;
};

// Times and tokens are those of the requests that succeeded, except for the lag.
struct Summary {
  explicit Summary(const Run& run);

  int num_succeeded = 0;
  std::map<std::string, ErrorCount> errors;
  double duration_s = 0;
  int max_open = 0;

  Distribution first_token_ms, per_token_ms, gap_ms, total_ms, lag_ms;
  Distribution queue_ms, prefill_ms, transfer_ms;

  int64_t num_prompt_tokens = 0;
  int64_t num_output_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_remote_tokens = 0;
  int64_t kv_bytes = 0;
  int num_fallbacks = 0;
  std::optional<int64_t> num_accepted_drafts;  // Empty if the server does not report them.

  // The share of the output tokens that were accepted drafts. NaN if it is not known.
  double AcceptedDraftShare() const;
  double PerSecond(double count) const { return duration_s > 0 ? count / duration_s : 0; }
};

// The names of one Distribution of a Summary, in JSON and for people.
struct Measure {
  const char* key;
  const char* title;
  Distribution Summary::*values;
};

inline constexpr Measure kLatencies[] = {
    {"first_token_ms", "Time to first token", &Summary::first_token_ms},
    {"per_token_ms", "Time per output token", &Summary::per_token_ms},
    {"gap_ms", "Gap between tokens", &Summary::gap_ms},
    {"total_ms", "End to end", &Summary::total_ms}};
inline constexpr Measure kOtherTimes[] = {
    {"queue_ms", "Server: queue", &Summary::queue_ms},
    {"prefill_ms", "Server: prefill", &Summary::prefill_ms},
    {"transfer_ms", "Server: transfer", &Summary::transfer_ms},
    {"lag_ms", "Harness's lag", &Summary::lag_ms}};

// Counts the requests that meet the limits. A failed request never does.
int CountWithin(const Run& run, const Limits& limits);
double Attainment(const Run& run, const Limits& limits);

// Where a sweep's attainment falls below kGoodShare.
struct Goodput {
  double rate = 0;     // The highest passing rate below `failing`, or 0 if there is none.
  double failing = 0;  // The lowest failing rate, or 0 if there is none.
};

Goodput GoodputOf(std::span<const Run> runs, const Limits& limits);

}  // namespace kvrelay::load
