#include "tests/support/child.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "common/base/check.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Child::Child(const std::filesystem::path& program, std::vector<std::string> arguments,
             std::string_view input, std::vector<std::string> environment) {
  arguments.insert(arguments.begin(), program.string());
  environment.emplace_back("CUDA_VISIBLE_DEVICES=");  // workers are held to the bits of the CPU
  // The first entry of a name counts, so a caller's own state folder wins over this one.
  environment.push_back("XDG_STATE_HOME=" + (folder_ / "state").string());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    if (variable.starts_with("PATH=") || variable.find("SAN_OPTIONS=") != std::string::npos) {
      environment.push_back(variable);
    }
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int fd = STDIN_FILENO;
  for (const char* name : {"in", "out", "err"}) {
    WriteFile(folder_ / name, fd == STDIN_FILENO ? input : "");
    posix_spawn_file_actions_addopen(&actions, fd++, (folder_ / name).c_str(), O_RDWR, 0);
  }
  // As from a terminal, whatever the test runner ignores.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  KVRELAY_CHECK(posix_spawn(&pid_, program.c_str(), &actions, &attributes,
                            Pointers(arguments).data(), Pointers(environment).data()) == 0);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
}

Child::~Child() {
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

Outcome Child::Wait() {
  // It stays unreaped, so that no other group can take its id before the destructor runs.
  siginfo_t info{};
  KVRELAY_CHECK(waitid(P_PID, pid_, &info, WEXITED | WNOWAIT) == 0);
  return {info.si_status + (info.si_code == CLD_EXITED ? 0 : 128), OutputSoFar(),
          Slurp(folder_ / "err")};
}

std::string AwaitAddress(const Child& child, const std::string& kind) {
  EXPECT_TRUE(Eventually([&] { return child.OutputSoFar().ends_with('\n'); }));
  const std::string line = child.OutputSoFar();
  const size_t start = line.find(kind + "=") + kind.size() + 1;
  return line.substr(start, line.find_first_of(" \n", start) - start);
}

}  // namespace kvrelay::test
