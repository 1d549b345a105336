#pragma once

#include <absl/functional/any_invocable.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>

namespace kvrelay {

// Runs tasks that may block, on threads that exist only while there is work. Thread-safe.
class WorkQueue {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Up to `max_threads` tasks run at once, and up to `max_waiting` more wait their turn.
  WorkQueue(int max_threads, int max_waiting)
      : max_threads_(max_threads), max_waiting_(max_waiting) {}

  // Waits until every task has run and has been destroyed.
  ~WorkQueue();

  // Returns false, and drops the task, if there is no room for it.
  [[nodiscard]] bool Submit(Task task);
  int64_t num_refused() const { return num_refused_; }

 private:
  void Work(Task task);

  const int max_threads_;
  const int max_waiting_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<Task> waiting_;
  int num_threads_ = 0;
  std::atomic<int64_t> num_refused_ = 0;
};

}  // namespace kvrelay
