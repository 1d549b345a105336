#pragma once

#include <atomic>
#include <csignal>

namespace kvrelay::command {

// While one of these lives, the first Ctrl-C is only noted, and interrupts a read. A second one
// ends the program as usual, which is the way out if a worker does not answer.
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

}  // namespace kvrelay::command
