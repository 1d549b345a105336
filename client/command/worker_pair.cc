#include "client/command/worker_pair.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <csignal>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

constexpr const char* kFreePort = "127.0.0.1:0";

// The first restart comes at once. Later ones wait twice as long each time, so that a worker that
// keeps crashing does not take the machine from the one that serves.
constexpr Duration kMinRestartDelay = std::chrono::seconds(1);
constexpr Duration kMaxRestartDelay = std::chrono::seconds(60);
// After a worker has run for this long, the delay before a restart goes back to zero.
constexpr Duration kStableTime = std::chrono::minutes(5);
constexpr Duration kTimeToExit = std::chrono::seconds(5);

int PollTimeoutMillis(std::optional<TimePoint> due) {
  return due ? static_cast<int>(std::ceil(std::max(0.0, ToMillis(*due - Clock::now())))) : -1;
}

}  // namespace

WorkerPair::~WorkerPair() {
  // The decode worker stops first, so that it never sees its prefill worker vanish.
  StopDecode().IgnoreError();
  prefill_.Stop(stop_signals_).IgnoreError();
  if (signal_fd_ >= 0) close(signal_fd_);
}

absl::Status WorkerPair::CheckInstalled() const {
  KVRELAY_RETURN_IF_ERROR(prefill_.CheckInstalled());
  return decode_.CheckInstalled();
}

absl::Status WorkerPair::CheckDecode(Arguments arguments) {
  arguments.insert(arguments.begin(), {"--check", "--log-level", "error"});
  KVRELAY_RETURN_IF_ERROR(decode_.Start(std::move(arguments)));
  return decode_.AwaitSuccess();
}

absl::Status WorkerPair::CatchSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGCHLD}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  signal_fd_ = signalfd(-1, &signals, SFD_CLOEXEC);
  return signal_fd_ >= 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, "signalfd");
}

absl::StatusOr<std::string> WorkerPair::LaunchPrefill(Arguments arguments) {
  prefill_arguments_ = std::move(arguments);
  KVRELAY_RETURN_IF_ERROR(StartPrefill());
  while (!prefill_.ReadyLine()) KVRELAY_RETURN_IF_ERROR(HandleNextEvent());
  KVRELAY_ASSIGN_OR_RETURN(prefill_address_, prefill_.AddressOf("grpc"));
  return *prefill_address_;
}

absl::StatusOr<std::string> WorkerPair::LaunchDecode(Arguments arguments) {
  KVRELAY_RETURN_IF_ERROR(decode_.Start(std::move(arguments)));
  while (!decode_.ReadyLine()) KVRELAY_RETURN_IF_ERROR(HandleNextEvent());
  return decode_.AddressOf("grpc");
}

absl::Status WorkerPair::Supervise() {
  while (true) KVRELAY_RETURN_IF_ERROR(HandleNextEvent());
}

absl::Status WorkerPair::HandleNextEvent() {
  pollfd sources[] = {{signal_fd_, POLLIN},
                      {prefill_.output_fd(), POLLIN},
                      {decode_.output_fd(), POLLIN},
                      {input_fd_, POLLIN}};
  if (poll(sources, std::size(sources), PollTimeoutMillis(restart_due_)) < 0 && errno != EINTR) {
    return absl::ErrnoToStatus(errno, "poll");
  }
  if (sources[1].revents != 0) prefill_.ReadOutput();
  if (sources[2].revents != 0) decode_.ReadOutput();
  if (char ignored[256]; sources[3].revents != 0 && read(input_fd_, ignored, sizeof ignored) <= 0) {
    return absl::CancelledError();
  }

  signalfd_siginfo signal{};
  if (sources[0].revents != 0 && read(signal_fd_, &signal, sizeof signal) > 0) {
    if (signal.ssi_signo != SIGCHLD) {
      stop_signals_.Note();
      if (signal.ssi_signo == SIGTERM) stop_timeout_ = drain_timeout_ + kTimeToExit;
      return absl::CancelledError();
    }
    KVRELAY_RETURN_IF_ERROR(decode_.CheckAlive());
    if (absl::Status end = prefill_.CheckAlive(); !end.ok()) {
      if (!prefill_address_) return end;  // It never worked, so another try would fail too.
      SchedulePrefillRestart(end);
    }
  }

  if (restart_due_ && Clock::now() >= *restart_due_) {
    restart_due_.reset();
    if (const absl::Status start = StartPrefill(); !start.ok()) SchedulePrefillRestart(start);
  }
  return absl::OkStatus();
}

absl::Status WorkerPair::StartPrefill() {
  Arguments arguments = prefill_arguments_;
  // Both are given so that KVRELAY_LISTEN and KVRELAY_HTTP apply to the decode worker alone.
  arguments.insert(arguments.end(),
                   {"--http", kFreePort, "--listen", prefill_address_.value_or(kFreePort)});
  prefill_started_ = Clock::now();
  return prefill_.Start(std::move(arguments));
}

void WorkerPair::SchedulePrefillRestart(const absl::Status& cause) {
  if (Clock::now() - prefill_started_ >= kStableTime) restart_delay_ = {};
  LogWarning(cause.message(), "; starting it again in ", ToSeconds(restart_delay_),
             " s. Until it is back, the decode worker computes prompts itself");
  restart_due_ = Clock::now() + restart_delay_;
  restart_delay_ = std::clamp(2 * restart_delay_, kMinRestartDelay, kMaxRestartDelay);
}

}  // namespace kvrelay::command
