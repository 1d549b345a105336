#include "common/base/work_queue.h"

#include <system_error>
#include <thread>

namespace kvrelay {

WorkQueue::~WorkQueue() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return num_threads_ == 0; });
}

bool WorkQueue::Submit(Task task) {
  const std::lock_guard lock(mutex_);
  if (num_threads_ == max_threads_) {
    if (std::ssize(waiting_) == max_waiting_) {
      ++num_refused_;
      return false;
    }
    waiting_.push_back(std::move(task));
    return true;
  }
  try {
    std::thread(&WorkQueue::Work, this, std::move(task)).detach();
  } catch (const std::system_error&) {
    ++num_refused_;  // the process may have no more threads
    return false;
  }
  ++num_threads_;
  return true;
}

void WorkQueue::Work(Task task) {
  while (true) {
    task();
    task = nullptr;
    const std::lock_guard lock(mutex_);
    if (waiting_.empty()) {
      --num_threads_;
      idle_.notify_all();
      return;
    }
    task = std::move(waiting_.front());
    waiting_.pop_front();
  }
}

}  // namespace kvrelay
