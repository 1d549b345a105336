#include "common/transfer/nccl/communicator_thread.h"

#include <algorithm>

namespace kvrelay {

void CommunicatorThread::Post(TimePoint due, absl::AnyInvocable<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back({due, std::move(task)});
  posted_.notify_one();
}

bool CommunicatorThread::IsStuck(Duration grace) const {
  const std::lock_guard lock(mutex_);
  return due_ && Clock::now() > *due_ + grace;
}

void CommunicatorThread::Work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    due_ = std::max(task.due, Clock::now());
    lock.unlock();
    task.run();
    task.run = nullptr;
    lock.lock();
    due_.reset();
  }
}

}  // namespace kvrelay
