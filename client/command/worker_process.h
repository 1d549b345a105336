#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kvrelay::command {

// A worker run as a child that never outlives this object, nor the thread that started it.
// It shares our standard error, but not our process group. Not thread-safe.
class WorkerProcess {
 public:
  explicit WorkerProcess(std::filesystem::path program) : program_(std::move(program)) {}
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  // Calls Stop.
  ~WorkerProcess();

  absl::Status CheckInstalled() const;
  // May be called again once CheckAlive or AwaitSuccess has seen the worker end.
  absl::Status Start(std::vector<std::string> arguments);

  // Fails, saying how, once a worker that was started has ended.
  absl::Status CheckAlive();
  // Waits for a run that ends by itself. Fails, saying how, unless it exits with 0.
  absl::Status AwaitSuccess();
  // Sends SIGINT and waits. SIGKILL follows if that takes too long, or if this process has a
  // blocked SIGINT or SIGTERM pending. Fails, saying how, unless the worker stops cleanly.
  absl::Status Stop();

  // Its standard output, to poll; -1 when there is nothing more to read.
  int output_fd() const { return output_fd_; }
  // Call when output_fd() is readable.
  void ReadOutput();

  // Its first line of output, once that is whole.
  std::optional<std::string> ReadyLine() const;
  // The address that this line gives for gRPC.
  absl::StatusOr<std::string> GrpcAddress() const;

 private:
  absl::Status DescribeEnd(int wait_status) const;

  std::filesystem::path program_;
  pid_t pid_ = -1;
  int output_fd_ = -1;
  std::string output_;
};

}  // namespace kvrelay::command
