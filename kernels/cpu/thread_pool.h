#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/affinity.h"
#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/scratch.h"

namespace kvrelay {

// Shares the tasks of one job at a time between the caller and some workers, without allocating.
// The caller waits only for tasks that have begun, never for a worker to turn up, so a busy machine
// costs little. Idle workers spin briefly, then sleep. One thread at a time may call it.
class ThreadPool {
 public:
  // Counts the caller. Throws std::system_error if the system refuses a thread.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Gives each thread cores of its own among the caller's CPUs, as DivideCpus() describes.
  void SpreadOverCores();

  // How many tasks to cut `cycles` of work into: one if sharing would not pay.
  int NumTasksFor(int64_t cycles) const;

  // Calls body(task, thread) for each task in [0, num_tasks), starting them in order. Calls that
  // overlap differ in `thread`, which is below num_threads(). `body` must not throw.
  template <class Body>
  void Run(int num_tasks, const Body& body) {
    RunJob({num_tasks, &body, [](const void* context, int task, int thread) {
              (*static_cast<const Body*>(context))(task, thread);
            }});
  }

  // Calls body(i) for each i in [0, count), sharing them out if they are worth it.
  template <class Body>
  void ForEach(int count, int64_t cycles_each, const Body& body) {
    if (count == 0) return;
    const EvenSplit split(count, std::min(count, NumTasksFor(count * cycles_each)));
    Run(split.num_parts(), [&](int task, int /*thread*/) {
      const Range range = split[task];
      for (int i = range.begin; i < range.end; ++i) body(i);
    });
  }

 private:
  struct Job {
    int num_tasks = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int task, int thread) = nullptr;
  };

  // Where threads sleep until a condition over sequentially consistent atomics holds.
  class Signal {
   public:
    template <class Condition>
    void SleepUntil(const Condition& condition);
    void WakeAll();

   private:
    std::atomic<int> num_sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void RunJob(const Job& job);
  void RunUnclaimedTasks(int thread);
  void Work(int thread);
  void Stop();

  Job job_;  // read only by a thread that holds an unfinished task
  alignas(kCacheLineBytes) std::atomic<int> num_unclaimed_ = 0;  // may dip below zero
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLineBytes) std::atomic<int> num_unfinished_ = 0;
  Signal job_posted_;
  Signal job_finished_;
  std::vector<std::thread> workers_;
  ThreadPlacement placement_;
};

}  // namespace kvrelay
