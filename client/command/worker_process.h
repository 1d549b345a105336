#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/clock.h"
#include "common/base/stop_signals.h"

namespace kvrelay::command {

// A worker that runs as a child process. It outlives neither this object nor the thread that
// started it. It shares our standard error, but not our process group. Not thread-safe.
class WorkerProcess {
 public:
  static constexpr Duration kStopTimeout = std::chrono::seconds(10);

  explicit WorkerProcess(std::filesystem::path program) : program_(std::move(program)) {}
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  // Stops the worker if it still runs.
  ~WorkerProcess();

  absl::Status CheckInstalled() const;
  // May be called again once CheckAlive or AwaitSuccess has seen the worker end.
  absl::Status Start(std::vector<std::string> arguments);

  // Fails, saying how, once a worker that was started has ended.
  absl::Status CheckAlive();
  // Waits for a run that ends by itself. Fails, saying how, unless it exits with 0.
  absl::Status AwaitSuccess();
  // Sends SIGINT and waits. SIGKILL follows after `timeout`, or once this process is asked to stop
  // a second time: its blocked SIGINTs and SIGTERMs are taken and noted in `signals` meanwhile.
  // Fails, saying how, unless the worker stops cleanly.
  absl::Status Stop(StopSignals& signals, Duration timeout = kStopTimeout);

  pid_t pid() const { return pid_; }

  // The worker's standard output, for poll(). It is -1 when there is nothing more to read.
  int output_fd() const { return output_fd_; }
  // Call when output_fd() is readable.
  void ReadOutput();

  // The worker's first line of output, once all of it has arrived.
  std::optional<std::string> ReadyLine() const;
  // The address that the ready line gives for "grpc" or "http".
  absl::StatusOr<std::string> AddressOf(std::string_view protocol) const;

 private:
  absl::Status DescribeEnd(int wait_status) const;

  std::filesystem::path program_;
  pid_t pid_ = -1;
  int output_fd_ = -1;
  std::string output_;
};

}  // namespace kvrelay::command
