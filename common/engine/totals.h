#pragma once

#include <absl/status/status.h>

#include <array>
#include <cstdint>
#include <numeric>

#include "common/base/histogram.h"

namespace kvrelay {

// Counts statuses by their code.
class StatusCounts {
 public:
  void Add(const absl::Status& status) { ++counts_[static_cast<int>(status.code())]; }
  int64_t Of(absl::StatusCode code) const { return counts_[static_cast<int>(code)]; }
  int64_t total() const { return std::accumulate(counts_.begin(), counts_.end(), int64_t{0}); }

 private:
  std::array<int64_t, static_cast<int>(absl::StatusCode::kUnauthenticated) + 1> counts_{};
};

// Counters and histograms since the engine started. docs/observability.md says what each measures.
struct EngineTotals {
  TimePoint start = Clock::now();
  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_remote_tokens = 0;
  int64_t num_computed_tokens = 0;  // Run here. One that ran half the layers counts as half.
  int64_t num_generated_tokens = 0;
  int64_t num_draft_tokens = 0;  // These are among the computed tokens.
  int64_t num_accepted_tokens = 0;
  int64_t kv_bytes_received = 0;
  int64_t kv_bytes_uploaded = 0;
  int64_t num_handoffs = 0;
  int64_t num_overlapped_steps = 0;
  StatusCounts fallbacks;
  StatusCounts outcomes;

  Histogram step;
  Histogram step_sequences{&Histogram::kCounts};
  Histogram step_tokens{&Histogram::kCounts};
  Histogram queue;
  Histogram request;
  Histogram first_token;
  Histogram token_gap;
  Histogram handoff;
  Histogram transfer;
};

}  // namespace kvrelay
