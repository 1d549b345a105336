#include "client/command/shell.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay::command {
namespace {

constexpr size_t kMaxOutputBytes = 1 << 20;

absl::StatusOr<pid_t> Spawn(std::string command, int input_fd, int output_fd) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input_fd, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  char* const arguments[] = {shell.data(), flag.data(), command.data(), nullptr};
  pid_t pid = 0;
  const int error = posix_spawn(&pid, shell.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start /bin/sh");
  return pid;
}

// Reads to the end, or until it has more than kMaxOutputBytes.
std::string ReadOutput(int fd) {
  std::string output;
  char buffer[4096];
  while (output.size() <= kMaxOutputBytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(fd, buffer, sizeof buffer));
    if (count <= 0) break;
    output.append(buffer, count);
  }
  return output;
}

}  // namespace

absl::StatusOr<std::string> RunShell(const std::string& command, const std::string& input) {
  // The input is a file, since a pipe would deadlock with a command that writes before it has read
  // everything.
  const int input_fd = memfd_create("input", MFD_CLOEXEC);
  if (input_fd < 0) return absl::ErrnoToStatus(errno, "memfd_create");
  const absl::Cleanup close_input = [input_fd] { close(input_fd); };
  int ends[2];
  if (pwrite(input_fd, input.data(), input.size(), 0) != std::ssize(input) ||
      pipe2(ends, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot set up its input and output");
  }
  std::signal(SIGCHLD, SIG_DFL);  // If it was inherited as ignored, waitpid() would miss the exit.
  const absl::StatusOr<pid_t> pid = Spawn(command, input_fd, ends[1]);
  close(ends[1]);
  std::string output = ReadOutput(ends[0]);
  close(ends[0]);
  KVRELAY_RETURN_IF_ERROR(pid.status());

  const bool is_too_long = output.size() > kMaxOutputBytes;
  if (is_too_long) kill(*pid, SIGKILL);
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(*pid, &status, 0)) < 0)
    return absl::ErrnoToStatus(errno, "waitpid");
  if (is_too_long) return InvalidArgument("it printed more than ", FormatBytes(kMaxOutputBytes));
  if (status == 0) return output;
  return absl::AbortedError(WIFEXITED(status) ? Cat("it exited with status ", WEXITSTATUS(status))
                                              : Cat("it was ended by signal ", WTERMSIG(status)));
}

}  // namespace kvrelay::command
