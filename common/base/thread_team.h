#pragma once

#include <absl/functional/function_ref.h>

#include <barrier>
#include <optional>
#include <thread>
#include <vector>

namespace kvrelay {

// Threads that do one task together, each always as the same member. Unlike the parts of a pool's
// work, all members really run at once, so they may wait for each other. Not thread-safe.
class ThreadTeam {
 public:
  explicit ThreadTeam(int size) : meeting_(size) {
    for (int member = 1; member < size; ++member) {
      threads_.emplace_back([this, member] {
        for (meeting_.arrive_and_wait(); task_; meeting_.arrive_and_wait()) {
          (*task_)(member);
          meeting_.arrive_and_wait();
        }
      });
    }
  }
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam() {
    task_.reset();
    meeting_.arrive_and_wait();
  }

  // The calling thread is member 0. Returns when all are done. `task` must not throw.
  void Run(absl::FunctionRef<void(int member)> task) {
    task_.emplace(task);
    meeting_.arrive_and_wait();
    task(0);
    meeting_.arrive_and_wait();
  }

 private:
  std::barrier<> meeting_;  // Before each task, and after it.
  std::optional<absl::FunctionRef<void(int)>> task_;
  std::vector<std::jthread> threads_;
};

}  // namespace kvrelay
