#include "common/grammar/child.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <system_error>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/grammar/child_protocol.h"

namespace kvrelay {
namespace {

absl::Status ChildFailure(std::string_view what, int error) {
  return Error(absl::StatusCode::kInternal, "cannot ", what, ": ",
               std::generic_category().message(error));
}

// The program is beside this one, or in the bin folder next to this one's, as for the tests.
std::string ChildProgram() {
  std::error_code error;
  const auto folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  const auto in_bin = folder.parent_path() / "bin/kvrelay-grammar";
  const auto beside = folder / "kvrelay-grammar";
  return std::filesystem::exists(beside, error) || !std::filesystem::exists(in_bin, error) ? beside
                                                                                           : in_bin;
}

// Unlike fork(), posix_spawn() copies no page tables, so the worker's other threads do not pause.
absl::StatusOr<pid_t> SpawnChild(int input, int output, const GrammarLimits& limits) {
  std::string program = ChildProgram();
  std::string seconds = Cat(limits.max_cpu_seconds);
  std::string bytes = Cat(limits.max_memory_bytes);
  char* arguments[] = {program.data(), seconds.data(), bytes.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return ChildFailure(Cat("run ", program), error);
  return pid;
}

absl::StatusOr<std::string> ReadChildOutput(int pipe, const GrammarLimits& limits,
                                            const std::atomic<bool>& cancelled) {
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::seconds(limits.max_elapsed_seconds);
  std::string output;
  std::string buffer(1 << 16, 0);
  while (!cancelled) {
    if (std::chrono::steady_clock::now() > deadline) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the machine was too busy to compile it in ", limits.max_elapsed_seconds,
                   " s; try again later");
    }
    pollfd readable = {.fd = pipe, .events = POLLIN};
    if (poll(&readable, 1, /*timeout=*/50) <= 0) continue;
    const ssize_t size = read(pipe, buffer.data(), buffer.size());
    if (size == 0) return output;
    if (size > 0) output.append(buffer, 0, size);
    if (std::ssize(output) > limits.max_compiled_bytes) {
      return InvalidArgument("compiled, it exceeds the limit of ", limits.max_compiled_bytes,
                             " bytes; simplify it");
    }
  }
  return absl::UnavailableError("the worker is stopping");
}

std::string AsOneLine(std::string message) {
  constexpr size_t kMaxBytes = 600;  // A message can quote a constraint of any length.
  message.resize(std::min(message.find_last_not_of("\n ") + 1, kMaxBytes));
  std::replace_if(
      message.begin(), message.end(), [](uint8_t c) { return c < ' '; }, ' ');
  return ToValidUtf8(message);
}

}  // namespace

absl::StatusOr<std::string> RunGrammarChild(std::string_view input, const GrammarLimits& limits,
                                            const std::atomic<bool>& cancelled) {
  // With a file as its input, the child can die at any time without breaking a pipe of ours.
  const int file = memfd_create("grammar", MFD_CLOEXEC);
  if (file < 0) return ChildFailure("make a file in memory", errno);
  const absl::Cleanup close_file = [&] { close(file); };
  if (pwrite(file, input.data(), input.size(), 0) != std::ssize(input)) {
    return ChildFailure("write a file in memory", errno);
  }
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return ChildFailure("make a pipe", errno);
  const absl::Cleanup close_pipe = [&] { close(ends[0]); };
  const absl::StatusOr<pid_t> pid = SpawnChild(file, ends[1], limits);
  close(ends[1]);
  KVRELAY_RETURN_IF_ERROR(pid.status());

  absl::StatusOr<std::string> output = ReadChildOutput(ends[0], limits, cancelled);
  if (!output.ok()) kill(*pid, SIGKILL);
  int status = 0;
  while (waitpid(*pid, &status, 0) < 0) {
    if (errno != EINTR) return ChildFailure("wait for kvrelay-grammar", errno);
  }
  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  if (!output.ok() || code == kGrammarCompiled) return output;
  if (code == kGrammarRefused) return InvalidArgument(AsOneLine(*std::move(output)));
  if (code == kGrammarOutOfMemory) {
    return InvalidArgument("compiling it needs more than the limit of ",
                           limits.max_memory_bytes >> 20, " MiB of memory; simplify it");
  }
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (signal == SIGKILL || signal == SIGXCPU) {
    return InvalidArgument("compiling it takes more than the limit of ", limits.max_cpu_seconds,
                           " s of CPU time; simplify it");
  }
  if (signal == SIGSEGV) return InvalidArgument("it nests too deeply for the compiler's stack");
  return Error(absl::StatusCode::kInternal, "kvrelay-grammar ended with the wait status ", status);
}

}  // namespace kvrelay
