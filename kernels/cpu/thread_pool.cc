#include "kernels/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace kvrelay {
namespace {

// Long enough to bridge the gap between two ops of a forward pass.
constexpr std::chrono::microseconds kSpinTime{100};
constexpr int kPollsPerClockRead = 64;

constexpr int64_t kMinTaskCycles = 10'000;
// More tasks than threads, so that a late or slow thread leaves its share to the others.
constexpr int kTasksPerThread = 3;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

enum class Core { kKeep, kOffer };

// Returns whether `condition` came true within kSpinTime.
template <class Condition>
bool SpinUntil(const Condition& condition, Core core) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kPollsPerClockRead; ++i) {
      if (condition()) return true;
      Pause();
    }
    if (core == Core::kOffer) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::SleepUntil(const Condition& condition) {
  std::unique_lock lock(mutex_);
  ++num_sleepers_;
  changed_.wait(lock, condition);
  --num_sleepers_;
}

void ThreadPool::Signal::WakeAll() {
  if (num_sleepers_ == 0) return;
  // A sleeper holds the mutex from testing its condition until it can be woken.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] { Work(thread); });
    }
  } catch (...) {
    Stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  job_posted_.WakeAll();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::SpreadOverCores() {
  std::vector<pthread_t> handles;
  handles.reserve(workers_.size());
  for (std::thread& worker : workers_) handles.push_back(worker.native_handle());
  placement_ = ThreadPlacement(handles, DivideCpus(AllowedCpus(), num_threads()));
}

int ThreadPool::NumTasksFor(int64_t cycles) const {
  if (workers_.empty()) return 1;
  const int wanted = static_cast<int>(
      std::clamp<int64_t>(cycles / kMinTaskCycles, 1, int64_t{kTasksPerThread} * num_threads()));
  return wanted > num_threads() ? RoundDown(wanted, num_threads()) : wanted;
}

void ThreadPool::RunJob(const Job& job) {
  if (job.num_tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < job.num_tasks; ++task) job.call(job.context, task, 0);
    return;
  }
  placement_.MakeRoomForCaller(sched_getcpu());
  job_ = job;
  num_unfinished_ = job.num_tasks;
  num_unclaimed_ = job.num_tasks;
  job_posted_.WakeAll();
  RunUnclaimedTasks(0);

  // Yielding the core here could cost a whole time slice for each op.
  const auto finished = [this] { return num_unfinished_ == 0; };
  if (!SpinUntil(finished, Core::kKeep)) job_finished_.SleepUntil(finished);
}

void ThreadPool::RunUnclaimedTasks(int thread) {
  while (num_unclaimed_ > 0) {
    // A successful decrement claims a task of whichever job is current by now, and that job cannot
    // end until the task has.
    const int num_left = num_unclaimed_--;
    if (num_left <= 0) return;
    job_.call(job_.context, job_.num_tasks - num_left, thread);
    if (--num_unfinished_ == 0) job_finished_.WakeAll();
  }
}

void ThreadPool::Work(int thread) {
  const auto needed = [this] { return num_unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    if (!SpinUntil(needed, Core::kOffer)) job_posted_.SleepUntil(needed);
    RunUnclaimedTasks(thread);
  }
}

}  // namespace kvrelay
