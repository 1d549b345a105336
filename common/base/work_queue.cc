#include "common/base/work_queue.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

namespace kvrelay {

WorkQueue::~WorkQueue() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return num_threads_ == 0; });
}

bool WorkQueue::Submit(Task task, Tenant tenant) {
  const std::lock_guard lock(mutex_);
  const auto known = tenants_.find(tenant);
  const int64_t num_own =
      known == tenants_.end() ? 0 : known->second.num_running + std::ssize(known->second.waiting);
  // A tenant may hold no more places than remain free, so some always remain for a newcomer.
  if (num_own >= 2 * max_tasks_ - num_tasks_) {
    ++num_refused_;
    return false;
  }
  if (num_threads_ == max_threads_) {
    tenants_[tenant].waiting.push_back(std::move(task));
    ++num_tasks_;
    return true;
  }
  try {
    std::thread(&WorkQueue::Work, this, std::move(task), tenant).detach();
  } catch (const std::system_error&) {
    ++num_refused_;  // the process may have no more threads
    return false;
  }
  TenantTasks& own = tenants_[tenant];
  ++own.num_running;
  own.last_start = ++num_starts_;
  ++num_threads_;
  ++num_tasks_;
  return true;
}

void WorkQueue::Work(Task task, Tenant tenant) {
  while (true) {
    task();
    task = nullptr;
    const std::lock_guard lock(mutex_);
    TenantTasks& own = tenants_.at(tenant);
    if (--own.num_running == 0 && own.waiting.empty()) tenants_.erase(tenant);
    if (--num_tasks_ < num_threads_) {  // every other task has a thread
      --num_threads_;
      idle_.notify_all();
      return;
    }
    const auto next = std::ranges::min_element(tenants_, {}, [](const auto& item) {
      const TenantTasks& tasks = item.second;
      return std::tuple(tasks.waiting.empty(), tasks.num_running, tasks.last_start);
    });
    TenantTasks& tasks = next->second;
    tenant = next->first;
    task = std::move(tasks.waiting.front());
    tasks.waiting.pop_front();
    ++tasks.num_running;
    tasks.last_start = ++num_starts_;
  }
}

}  // namespace kvrelay
