#include "common/format/bus_errors.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

namespace kvrelay {
namespace {

// A signal handler may not take a mutex, but it may spin on a flag. No thread reads a mapped file
// while it holds this one, so the handler never waits for its own thread.
class SpinLock {
 public:
  void lock() {
    while (is_held_.test_and_set(std::memory_order_acquire)) continue;
  }
  void unlock() { is_held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag is_held_;
};

struct Range {
  uintptr_t end = 0;
  std::string message;
};

SpinLock ranges_lock;
std::map<uintptr_t, Range>* ranges = nullptr;  // by their starts; never freed
struct sigaction previous_action;

void HandleBusError(int number, siginfo_t* info, void* /*context*/) {
  // The code is positive for a fault, and not for a signal that a process sent.
  if (info->si_code > 0) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    const std::lock_guard lock(ranges_lock);
    for (const auto& [start, range] : *ranges) {
      if (address < start || address >= range.end) continue;
      [[maybe_unused]] const ssize_t ignored =
          write(STDERR_FILENO, range.message.data(), range.message.size());
      _exit(1);
    }
  }
  sigaction(number, &previous_action, nullptr);
  raise(number);
}

void InstallHandler() {
  ranges = new std::map<uintptr_t, Range>;
  struct sigaction action {};
  action.sa_sigaction = HandleBusError;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &previous_action);
}

}  // namespace

BusErrorMessage::BusErrorMessage(std::string_view range, std::string message)
    : start_(range.data()) {
  static std::once_flag installed;
  std::call_once(installed, InstallHandler);
  const auto start = reinterpret_cast<uintptr_t>(start_);
  const std::lock_guard lock(ranges_lock);
  (*ranges)[start] = {start + range.size(), std::move(message)};
}

BusErrorMessage::~BusErrorMessage() {
  const std::lock_guard lock(ranges_lock);
  ranges->erase(reinterpret_cast<uintptr_t>(start_));
}

}  // namespace kvrelay
