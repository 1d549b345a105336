#pragma once

#include <string>
#include <string_view>

namespace kvrelay {

// While this object lives, a SIGBUS from reading `range` prints `message` on standard error and
// ends the process with status 1. The system raises that signal for a page of a mapped file that
// it cannot deliver. Any other SIGBUS is handled as it would have been. Thread-safe.
class BusErrorMessage {
 public:
  BusErrorMessage(std::string_view range, std::string message);
  BusErrorMessage(const BusErrorMessage&) = delete;
  BusErrorMessage& operator=(const BusErrorMessage&) = delete;
  ~BusErrorMessage();

 private:
  const char* const start_;
};

}  // namespace kvrelay
