#include "client/command/up.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "client/command/worker_process.h"
#include "common/base/status.h"
#include "common/model/hub/hub.h"

namespace kvrelay::command {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFreePort = "127.0.0.1:0";

// Owns both workers, and turns signals and their output into one stream of events.
class WorkerPair {
 public:
  explicit WorkerPair(const fs::path& folder)
      : prefill_(folder / "kvrelay-prefill"), decode_(folder / "kvrelay-decode") {}
  ~WorkerPair() {
    if (signal_fd_ >= 0) close(signal_fd_);
  }

  WorkerProcess& prefill() { return prefill_; }
  WorkerProcess& decode() { return decode_; }

  absl::Status CatchSignals() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int number : {SIGINT, SIGTERM, SIGCHLD}) sigaddset(&signals, number);
    std::signal(SIGCHLD, SIG_DFL);  // If it came to us ignored, exits would go unreported.
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    signal_fd_ = signalfd(-1, &signals, SFD_CLOEXEC);
    return signal_fd_ >= 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, "signalfd");
  }

  // Fails if a worker has ended, and with kCancelled on SIGINT or SIGTERM.
  absl::Status HandleNextEvent() {
    pollfd sources[] = {
        {signal_fd_, POLLIN}, {prefill_.output_fd(), POLLIN}, {decode_.output_fd(), POLLIN}};
    if (poll(sources, std::size(sources), -1) < 0 && errno != EINTR) {
      return absl::ErrnoToStatus(errno, "poll");
    }
    if (sources[1].revents != 0) prefill_.ReadOutput();
    if (sources[2].revents != 0) decode_.ReadOutput();

    // Ctrl-C reaches the workers too. Lower numbers are read first, so it is seen before their
    // exit.
    signalfd_siginfo signal{};
    if (sources[0].revents == 0 || read(signal_fd_, &signal, sizeof signal) <= 0) {
      return absl::OkStatus();
    }
    if (signal.ssi_signo != SIGCHLD) return absl::CancelledError();
    KVRELAY_RETURN_IF_ERROR(prefill_.CheckAlive());
    return decode_.CheckAlive();
  }

  // Returns the worker's gRPC address once it can serve.
  absl::StatusOr<std::string> Launch(WorkerProcess& worker, const UpOptions& options,
                                     WorkerFlags flags) {
    flags.insert(options.shared.begin(), options.shared.end());
    // The two share a device, on which NCCL would refuse them.
    flags.insert({{"--gpu-memory", "45%"}, {"--transport", "grpc"}});
    std::vector<std::string> arguments = {"--model", options.model};
    for (const auto& [flag, value] : flags) arguments.insert(arguments.end(), {flag, value});
    KVRELAY_RETURN_IF_ERROR(worker.Start(std::move(arguments)));
    while (!worker.ReadyLine()) KVRELAY_RETURN_IF_ERROR(HandleNextEvent());
    return worker.GrpcAddress();
  }

 private:
  // Destroyed in reverse: decode stops first, so it never sees its prefill worker vanish.
  WorkerProcess prefill_;
  WorkerProcess decode_;
  int signal_fd_ = -1;
};

absl::Status Serve(WorkerPair& pair, const UpOptions& options) {
  KVRELAY_RETURN_IF_ERROR(pair.CatchSignals());
  // The decode worker gets this one as a flag, or both would try to take the address.
  WorkerFlags decode_flags = options.decode_only;
  if (const char* admin = std::getenv("KVRELAY_ADMIN"); admin && *admin)
    decode_flags["--admin"] = admin;
  unsetenv("KVRELAY_ADMIN");
  // Both are given so that KVRELAY_LISTEN and KVRELAY_HTTP apply to the decode worker alone.
  KVRELAY_ASSIGN_OR_RETURN(
      const std::string prefill_address,
      pair.Launch(pair.prefill(), options, {{"--listen", kFreePort}, {"--http", kFreePort}}));
  decode_flags["--prefill"] = prefill_address;
  KVRELAY_ASSIGN_OR_RETURN(const std::string address,
                           pair.Launch(pair.decode(), options, decode_flags));

  std::cout << *pair.decode().ReadyLine() << std::endl;
  const std::string self = program_invocation_name;
  std::cerr << Cat("Ctrl-C stops both workers. In another terminal, try:\n  ", self,
                   " generate --target ", address,
                   " --prompt 'Once upon a time' --max-tokens 64 --stats\n  ", self,
                   " chat --target ", address, "\n");
  while (true) KVRELAY_RETURN_IF_ERROR(pair.HandleNextEvent());
}

}  // namespace

absl::Status Up(const UpOptions& options) {
  std::error_code error;
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read /proc/self/exe");
  WorkerPair pair(self.parent_path());
  KVRELAY_RETURN_IF_ERROR(pair.prefill().CheckInstalled());
  KVRELAY_RETURN_IF_ERROR(pair.decode().CheckInstalled());

  // The workers get the name that the user gave, to report it, and find it in the cache.
  KVRELAY_RETURN_IF_ERROR(ResolveModel(options.model).status());
  setenv("HF_HUB_OFFLINE", "1", /*overwrite=*/1);

  const absl::Status status = Serve(pair, options);
  return absl::IsCancelled(status) ? absl::OkStatus() : status;
}

}  // namespace kvrelay::command
