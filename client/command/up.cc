#include "client/command/up.h"

#include <absl/strings/escaping.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "client/command/worker_pair.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"
#include "common/worker/fetch_model.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay::command {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWorkerKeyBytes = 24;
// As in the workers.
constexpr double kDefaultDrainSeconds = 25;
constexpr double kMaxDrainSeconds = 86400;

// Returns an empty string if the flag was not given.
std::string ValueOf(const WorkerFlags& flags, const std::string& name) {
  const auto found = flags.find(name);
  return found == flags.end() ? "" : found->second;
}

// Returns the path of a file with a random key. The file is in memory, and the workers inherit its
// descriptor, so no other user can read it and nothing is left behind however `up` ends.
absl::StatusOr<std::string> MakeWorkerKeyFile() {
  std::string bytes(kWorkerKeyBytes, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0)
    return absl::ErrnoToStatus(errno, "cannot make a key for the workers");
  const std::string key = absl::BytesToHexString(bytes);
  const int fd = memfd_create("worker-key", /*flags=*/0);
  if (fd < 0 || write(fd, key.data(), key.size()) != std::ssize(key))
    return absl::ErrnoToStatus(errno, "cannot store a key for the workers");
  return Cat("/proc/self/fd/", fd);
}

// Asks in a child process, because CUDA starts threads, which would take this one's signals.
int CountGpusApart() {
  constexpr int kMaxExitCode = 255;
  const pid_t child = fork();
  if (child == 0) _exit(std::min(CountGpus(), kMaxExitCode));
  int status = 0;
  const bool has_exited = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
  return has_exited ? WEXITSTATUS(status) : 0;
}

// Gives each worker GPUs of its own if there are enough. Two workers on the same GPUs would hold
// the weights twice only to take turns, so the decode worker then runs alone.
void AssignGpus(UpOptions& options) {
  const std::string device = ValueOf(options.shared, "--device");
  if (device == "cpu" || ValueOf(options.shared, "--gpu-layers") == "0") return;
  const int num_gpus = CountGpusApart();
  // The worker reports a value that is not a number.
  const int num_ranks = ParseNumber<int>(ValueOf(options.shared, "--tensor-parallel")).value_or(1);
  if ((device.empty() || device == "auto") && num_gpus / 2 >= std::max(num_ranks, 1)) {
    options.shared.erase("--device");
    options.decode_only["--device"] = "cuda:0";
    options.prefill_only["--device"] = Cat("cuda:", num_ranks);
  } else if (num_gpus > 0) {
    options.has_prefill_worker = false;
    options.shared.insert({"--transport", "grpc"});  // This saves the memory that NCCL would take.
  }
}

// Adds what the two workers need from each other, where the user has not chosen otherwise.
absl::StatusOr<UpOptions> WithDefaults(UpOptions options) {
  AssignGpus(options);
  // Without a key of its own, the prefill worker would be a way around the API keys.
  if (!ValueOf(options.decode_only, "--api-keys-file").empty() &&
      ValueOf(options.shared, "--worker-key-file").empty()) {
    KVRELAY_ASSIGN_OR_RETURN(options.shared["--worker-key-file"], MakeWorkerKeyFile());
  }
  return options;
}

WorkerPair::Arguments ArgumentsOf(const UpOptions& options, WorkerFlags flags) {
  flags.insert(options.shared.begin(), options.shared.end());
  WorkerPair::Arguments arguments = {"--model", options.model};
  for (const auto& [flag, value] : flags) arguments.insert(arguments.end(), {flag, value});
  return arguments;
}

WorkerPair::Arguments DecodeArguments(const UpOptions& options) {
  WorkerPair::Arguments arguments = ArgumentsOf(options, options.decode_only);
  arguments.insert(arguments.end(), options.decode_arguments.begin(),
                   options.decode_arguments.end());
  return arguments;
}

// Downloads the models once, here. The workers still get the names that the user gave, so that they
// report them, and find the files in the cache.
absl::Status FetchModels(const UpOptions& options) {
  KVRELAY_RETURN_IF_ERROR(FetchModel(options.model).status());
  if (const std::string draft = ValueOf(options.decode_only, "--draft-model"); !draft.empty())
    KVRELAY_RETURN_IF_ERROR(FetchModel(draft).status());
  setenv("HF_HUB_OFFLINE", "1", /*overwrite=*/1);
  return absl::OkStatus();
}

std::string PageUrl(const UpOptions& options, const std::string& http_address) {
  // A browser cannot open an address that stands for every interface.
  return Cat(ValueOf(options.shared, "--tls-cert").empty() ? "http://" : "https://",
             http_address.starts_with("0.0.0.0:") || http_address.starts_with("[::]:")
                 ? "localhost" + http_address.substr(http_address.rfind(':'))
                 : http_address,
             "/");
}

void PrintHint(const UpOptions& options, const std::string& address, const std::string& page_url) {
  std::string target = Cat(" --target ", address);
  if (!ValueOf(options.decode_only, "--api-keys-file").empty()) target += " --api-key KEY";
  if (!ValueOf(options.shared, "--tls-cert").empty()) target += " --tls-ca CA_FILE";
  const std::string self = program_invocation_name;
  std::cerr << Cat("Open ", page_url, " in a browser, or try these in another terminal:\n  ", self,
                   " generate", target, " 'Once upon a time' --max-tokens 64 --stats\n  ", self,
                   " chat", target, "\nCtrl-C stops ",
                   options.has_prefill_worker ? "both workers" : "the worker", ".\n");
}

absl::Status Serve(WorkerPair& pair, UpOptions options) {
  KVRELAY_RETURN_IF_ERROR(pair.CatchSignals());
  if (options.stops_on_eof) pair.WatchInput(STDIN_FILENO);
  if (options.has_prefill_worker) {
    KVRELAY_ASSIGN_OR_RETURN(options.decode_only["--prefill"],
                             pair.LaunchPrefill(ArgumentsOf(options, options.prefill_only)));
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::string address, pair.LaunchDecode(DecodeArguments(options)));
  std::cout << *pair.decode().ReadyLine() << std::endl;
  KVRELAY_ASSIGN_OR_RETURN(const std::string http, pair.decode().AddressOf("http"));
  if (!options.stops_on_eof) PrintHint(options, address, PageUrl(options, http));
  return pair.Supervise();
}

}  // namespace

absl::Status Up(const UpOptions& options) {
  std::error_code error;
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read /proc/self/exe");
  // The worker reports a value that is not a number, or is out of range.
  const double drain_seconds = ParseNumber<double>(ValueOf(options.shared, "--drain-timeout"))
                                   .value_or(kDefaultDrainSeconds);
  WorkerPair pair(self.parent_path(),
                  FromSeconds(std::clamp(drain_seconds, 0.0, kMaxDrainSeconds)));
  KVRELAY_RETURN_IF_ERROR(pair.CheckInstalled());
  std::signal(SIGCHLD, SIG_DFL);  // If it was inherited as ignored, exits would go unreported.
  KVRELAY_ASSIGN_OR_RETURN(const UpOptions complete, WithDefaults(options));

  // The decode worker gets --admin as a flag. In the environment, both workers would try to bind
  // it.
  unsetenv("KVRELAY_ADMIN");

  // A download and two loads may take minutes, so the flags are checked first. Checking the decode
  // worker's is enough, since the prefill worker gets only a subset of the user's flags.
  KVRELAY_RETURN_IF_ERROR(pair.CheckDecode(DecodeArguments(complete)));
  KVRELAY_RETURN_IF_ERROR(FetchModels(complete));

  const absl::Status status = Serve(pair, complete);
  return absl::IsCancelled(status) ? pair.StopDecode() : status;
}

}  // namespace kvrelay::command
