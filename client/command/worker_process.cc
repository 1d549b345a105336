#include "client/command/worker_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <utility>

#include "common/base/status.h"

namespace kvrelay::command {
namespace {

[[noreturn]] void BecomeWorker(pid_t parent, int output_fd, char* const* argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // The parent died before the call above.
  // In a group of its own, the worker hears of Ctrl-C only from its parent, which stops the two
  // workers in order. It must still be able to log to a terminal that has `tostop` set.
  setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(output_fd, STDOUT_FILENO);
  execv(argv[0], argv);
  std::perror(argv[0]);
  _exit(127);
}

// Waits up to 10 ms for SIGINT or SIGTERM, and consumes it.
bool AwaitStopSignalBriefly() {
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, SIGINT);
  sigaddset(&wanted, SIGTERM);
  const timespec timeout{.tv_nsec = 10'000'000};
  return sigtimedwait(&wanted, nullptr, &timeout) > 0;
}

}  // namespace

WorkerProcess::~WorkerProcess() {
  StopSignals signals;
  Stop(signals).IgnoreError();
  if (output_fd_ >= 0) close(output_fd_);
}

absl::Status WorkerProcess::Stop(StopSignals& signals, Duration timeout) {
  if (pid_ <= 0) return absl::OkStatus();
  kill(pid_, SIGINT);
  const TimePoint deadline = Clock::now() + timeout;
  int status = 0;
  while (waitpid(pid_, &status, WNOHANG) == 0) {
    if (Clock::now() > deadline || signals.is_repeated()) kill(pid_, SIGKILL);
    if (AwaitStopSignalBriefly()) signals.Note();
  }
  pid_ = -1;
  // A worker that SIGINT itself ends has not begun to handle signals, and so has nothing to lose.
  const bool is_clean = status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGINT);
  return is_clean ? absl::OkStatus() : DescribeEnd(status);
}

absl::Status WorkerProcess::CheckInstalled() const {
  if (access(program_.c_str(), X_OK) == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound, "cannot run ", program_.string(),
               "; the workers must lie beside kvrelay, where scripts/build puts them");
}

absl::Status WorkerProcess::Start(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program_.string());
  std::vector<char*> argv;
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  if (output_fd_ >= 0) close(std::exchange(output_fd_, -1));
  output_.clear();
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  output_fd_ = ends[0];
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ == 0) BecomeWorker(parent, ends[1], argv.data());
  const int cause = errno;
  close(ends[1]);
  return pid_ > 0 ? absl::OkStatus() : absl::ErrnoToStatus(cause, "cannot start a process");
}

absl::Status WorkerProcess::CheckAlive() {
  int status = 0;
  if (pid_ <= 0 || waitpid(pid_, &status, WNOHANG) == 0) return absl::OkStatus();
  pid_ = -1;
  return DescribeEnd(status);
}

absl::Status WorkerProcess::AwaitSuccess() {
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0)) < 0)
    return absl::ErrnoToStatus(errno, "waitpid");
  pid_ = -1;
  return status == 0 ? absl::OkStatus() : DescribeEnd(status);
}

absl::Status WorkerProcess::DescribeEnd(int wait_status) const {
  const int number = WTERMSIG(wait_status);
  const std::string how = WIFSIGNALED(wait_status)
                              ? Cat("was ended by signal ", number, " (", strsignal(number), ")")
                              : Cat("exited with status ", WEXITSTATUS(wait_status));
  return Error(absl::StatusCode::kAborted, program_.filename().string(), " ", how);
}

void WorkerProcess::ReadOutput() {
  char block[512];
  const ssize_t size = read(output_fd_, block, sizeof block);
  if (size <= 0) {
    close(std::exchange(output_fd_, -1));
  } else if (!ReadyLine()) {
    output_.append(block, size);
  }
}

std::optional<std::string> WorkerProcess::ReadyLine() const {
  const size_t end = output_.find('\n');
  return end == std::string::npos ? std::nullopt : std::optional(output_.substr(0, end));
}

absl::StatusOr<std::string> WorkerProcess::AddressOf(std::string_view protocol) const {
  const std::string label = Cat(" ", protocol, "=");
  const std::string line = ReadyLine().value_or("");
  const size_t marker = line.find(label);
  if (marker == std::string::npos) {
    return absl::InternalError(Cat("a worker printed \"", line, "\" instead of its ready line"));
  }
  const size_t start = marker + label.size();
  return line.substr(start, line.find(' ', start) - start);
}

}  // namespace kvrelay::command
