#pragma once

#include <absl/functional/any_invocable.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "common/base/clock.h"

namespace kvrelay {

// The only thread that calls NCCL, any of whose calls may never return.
// Thread-safe. Its destructor waits for the tasks that are left.
class CommunicatorThread {
 public:
  // Runs and destroys `task` on the thread. `due` is when IsStuck() expects it to have finished.
  void Post(TimePoint due, absl::AnyInvocable<void()> task);

  // Whether a task has been running for `grace` beyond its time.
  bool IsStuck(Duration grace) const;

 private:
  struct Task {
    TimePoint due;
    absl::AnyInvocable<void()> run;
  };

  void Work(const std::stop_token& stop);

  mutable std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Task> tasks_;
  std::optional<TimePoint> due_;
  std::jthread thread_{[this](const std::stop_token& stop) { Work(stop); }};
};

}  // namespace kvrelay
