#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "client/command/worker_process.h"
#include "common/base/clock.h"
#include "common/base/stop_signals.h"

namespace kvrelay::command {

// Supervises the two workers of `kvrelay up`, and stops them when it is destroyed. Once
// CatchSignals has been called, the methods that wait fail with kCancelled on SIGINT or SIGTERM.
// Not thread-safe.
class WorkerPair {
 public:
  using Arguments = std::vector<std::string>;

  // `folder` holds both programs. A service manager sends its SIGTERM to the workers too, so after
  // that signal they get their `drain_timeout` to stop.
  WorkerPair(const std::filesystem::path& folder, Duration drain_timeout)
      : prefill_(folder / "kvrelay-prefill"),
        decode_(folder / "kvrelay-decode"),
        drain_timeout_(drain_timeout) {}
  ~WorkerPair();

  absl::Status CheckInstalled() const;
  // Has the decode program check its flags, key files and ports, which loads nothing. The program
  // itself reports what is wrong.
  absl::Status CheckDecode(Arguments arguments);

  absl::Status CatchSignals();
  // Makes the end of that input count as a SIGINT.
  void WatchInput(int fd) { input_fd_ = fd; }
  // Each starts its worker, waits until that can serve, and returns its gRPC address. The prefill
  // worker takes free loopback ports.
  absl::StatusOr<std::string> LaunchPrefill(Arguments arguments);
  absl::StatusOr<std::string> LaunchDecode(Arguments arguments);
  // Restarts the prefill worker whenever it ends. Returns on a signal, or when the decode worker
  // ends.
  absl::Status Supervise();
  // Stops the decode worker. Fails if it does not stop cleanly, as when it loses sessions.
  absl::Status StopDecode() { return decode_.Stop(stop_signals_, stop_timeout_); }

  const WorkerProcess& decode() const { return decode_; }

 private:
  absl::Status HandleNextEvent();
  absl::Status StartPrefill();
  void SchedulePrefillRestart(const absl::Status& cause);

  WorkerProcess prefill_;
  WorkerProcess decode_;
  const Duration drain_timeout_;
  int signal_fd_ = -1;
  int input_fd_ = -1;
  StopSignals stop_signals_;
  Duration stop_timeout_ = WorkerProcess::kStopTimeout;

  Arguments prefill_arguments_;
  // Set once the prefill worker has been ready. A restart reuses it, since the decode worker calls
  // there.
  std::optional<std::string> prefill_address_;
  TimePoint prefill_started_;
  std::optional<TimePoint> restart_due_;
  Duration restart_delay_{};  // The delay before the next restart.
};

}  // namespace kvrelay::command
