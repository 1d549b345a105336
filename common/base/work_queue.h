#pragma once

#include <absl/functional/any_invocable.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>

#include "common/base/tenant.h"

namespace kvrelay {

// Runs tasks that may block, on threads that exist only while there is work. Thread-safe.
//
// Tenants share it fairly. A free thread goes to the tenant that has the fewest tasks running, and
// a tenant that has filled the queue does not shut the others out.
class WorkQueue {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Up to `max_threads` tasks run at once, and up to `max_waiting` more wait their turn. Several
  // tenants together may have twice as many tasks. Those beyond the limit wait too, or get threads
  // of their own if `max_waiting` is 0.
  WorkQueue(int max_threads, int max_waiting)
      : max_threads_(max_waiting == 0 ? 2 * int64_t{max_threads} : max_threads),
        max_tasks_(int64_t{max_threads} + max_waiting) {}

  // Waits until every task has run and has been destroyed.
  ~WorkQueue();

  // Returns false, and drops the task, if there is no room for it.
  [[nodiscard]] bool Submit(Task task, Tenant tenant = kNoTenant);
  int64_t num_refused() const { return num_refused_; }

 private:
  struct TenantTasks {
    std::deque<Task> waiting;
    int num_running = 0;
    int64_t last_start = 0;  // the value of `num_starts_` when one of its tasks last started
  };

  void Work(Task task, Tenant tenant);

  const int64_t max_threads_;
  const int64_t max_tasks_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::map<Tenant, TenantTasks> tenants_;  // those that have tasks
  int num_threads_ = 0;
  int64_t num_tasks_ = 0;  // running or waiting
  int64_t num_starts_ = 0;
  std::atomic<int64_t> num_refused_ = 0;
};

}  // namespace kvrelay
