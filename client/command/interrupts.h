#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <stop_token>
#include <thread>

namespace kvrelay::command {

// While one of these lives, the first Ctrl-C is only noted, and interrupts a read. A second one
// ends the program as usual.
class Interrupts {
 public:
  Interrupts() {
    struct sigaction action {};
    action.sa_handler = [](int /*number*/) { has_caught = true; };
    action.sa_flags = SA_RESETHAND;
    sigaction(SIGINT, &action, &previous_);
  }
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts() {
    sigaction(SIGINT, &previous_, nullptr);
    has_caught = false;
  }

  static bool HasCaught() { return has_caught; }

 private:
  static inline std::atomic<bool> has_caught = false;
  struct sigaction previous_ {};
};

// A stop token that fires once an Interrupts has caught a Ctrl-C. A signal handler may not fire it,
// so a thread keeps looking.
class CancelOnInterrupt {
 public:
  std::stop_token token() const { return source_.get_token(); }

 private:
  void Watch(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any sleep;
    while (!sleep.wait_for(lock, stop, std::chrono::milliseconds(20), Interrupts::HasCaught)) {
      if (stop.stop_requested()) return;
    }
    source_.request_stop();
  }

  std::stop_source source_;
  std::jthread thread_{[this](const std::stop_token& stop) { Watch(stop); }};
};

}  // namespace kvrelay::command
