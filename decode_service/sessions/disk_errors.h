#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "common/base/clock.h"
#include "common/base/log.h"

namespace kvrelay {

// Counts and logs failed reads or failed writes in the state directory. Otherwise only the caller
// would hear of them, and not the operator. Thread-safe.
class DiskErrors {
 public:
  // Counts and logs `status` if it is a failure, and returns it. A full disk fails every call, so
  // the log gets at most one line a second.
  absl::Status Note(absl::Status status) {
    if (status.ok()) return status;
    ++count_;
    const TimePoint now = Clock::now();
    TimePoint next = next_line_;
    if (now >= next && next_line_.compare_exchange_strong(next, now + std::chrono::seconds(1)))
      LogError("state directory: ", status.message());
    return status;
  }

  int64_t count() const { return count_; }

 private:
  std::atomic<int64_t> count_ = 0;
  std::atomic<TimePoint> next_line_ = TimePoint::min();
};

}  // namespace kvrelay
