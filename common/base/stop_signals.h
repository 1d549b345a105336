#pragma once

#include <atomic>
#include <chrono>

#include "common/base/clock.h"

namespace kvrelay {

// Tells a second request to stop from a duplicate of the first. One request often arrives as
// several signals: systemd signals every process of a service while their parent does too, and
// `timeout` signals both its child and the child's group. Safe to use in a signal handler.
class StopSignals {
 public:
  // Call for each SIGINT or SIGTERM.
  void Note() {
    const TimePoint now = Clock::now();
    TimePoint first = kNever;
    if (!first_.compare_exchange_strong(first, now) && now - first > kDuplicateWindow)
      is_repeated_ = true;
  }

  // Whether the stop was requested again, which means that it should not wait for anything.
  bool is_repeated() const { return is_repeated_; }

 private:
  static constexpr TimePoint kNever = TimePoint::max();
  static constexpr Duration kDuplicateWindow = std::chrono::seconds(1);

  std::atomic<TimePoint> first_ = kNever;
  std::atomic<bool> is_repeated_ = false;
};

}  // namespace kvrelay
