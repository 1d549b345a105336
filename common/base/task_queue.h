#pragma once

#include <absl/functional/any_invocable.h>

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

// The way from other threads to the engine thread. A letter is run and destroyed there.
class TaskQueue {
 public:
  using Letter = absl::AnyInvocable<void()>;

  // Any thread.
  void Post(Letter letter) {
    const std::lock_guard lock(mutex_);
    letters_.push_back(std::move(letter));
    arrived_.notify_one();
  }

  // Engine thread: runs the letters that are here, in order. Returns whether there were any.
  bool Deliver() {
    std::vector<Letter> letters;
    {
      const std::lock_guard lock(mutex_);
      letters.swap(letters_);
    }
    for (Letter& letter : letters) std::exchange(letter, nullptr)();
    return !letters.empty();
  }

  // Engine thread: sleeps until there is a letter, for at most `patience`. Returns whether there
  // is.
  bool WaitFor(Duration patience) {
    std::unique_lock lock(mutex_);
    return arrived_.wait_for(lock, patience, [this] { return !letters_.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Letter> letters_;
};

}  // namespace kvrelay
