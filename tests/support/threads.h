// For tests with threads. They wait for events and never for time to pass.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace kvrelay::test {

// Far more than anything takes: reaching it means that the test has failed.
inline constexpr std::chrono::seconds kWaitTimeout(60);

// Whether `condition` comes to hold.
inline bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kWaitTimeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

// Stops threads at a point until the test lets them go on.
class Gate {
 public:
  void Pass() {
    std::unique_lock lock(mutex_);
    is_reached_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, kWaitTimeout, [this] { return is_open_; });
  }

  // Whether a thread comes to the gate.
  bool IsReached() {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kWaitTimeout, [this] { return is_reached_; });
  }

  void Open() {
    const std::lock_guard lock(mutex_);
    is_open_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_reached_ = false;
  bool is_open_ = false;
};

}  // namespace kvrelay::test
