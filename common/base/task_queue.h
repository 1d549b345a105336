#pragma once

#include <absl/functional/any_invocable.h>

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

// Carries work from any thread to the one that owns the queue. A task is run and destroyed there.
class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Thread-safe.
  void Post(Task task) { PostWhenRoom(SIZE_MAX, std::move(task)); }

  // Like Post(), but first waits until fewer than `max_posted` tasks await the next RunAll(). Any
  // thread but the owner may call it.
  void PostWhenRoom(size_t max_posted, Task task) {
    std::unique_lock lock(mutex_);
    taken_.wait(lock, [&] { return posted_.size() < max_posted; });
    posted_.push_back(std::move(task));
    arrived_.notify_one();
  }

  // For the owner: runs the tasks that have been posted so far, in order. Returns whether there
  // were any.
  bool RunAll() {
    running_.clear();
    {
      const std::lock_guard lock(mutex_);
      running_.swap(posted_);
      taken_.notify_all();
    }
    for (Task& task : running_) std::exchange(task, nullptr)();
    return !running_.empty();
  }

  // For the owner: sleeps until a task has been posted. Returns false if `timeout` passes first.
  bool WaitFor(Duration timeout) {
    std::unique_lock lock(mutex_);
    return arrived_.wait_for(lock, timeout, [this] { return !posted_.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable taken_;
  std::vector<Task> posted_;
  std::vector<Task> running_;  // A member, so that both vectors keep their capacity.
};

}  // namespace kvrelay
