#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/files.h"

namespace kvrelay::test {

struct Outcome {
  // 128 + the number, for a signal.
  int exit_code;
  std::string out;
  std::string err;
};

// A program in a process group of its own, whose streams are files. The group is killed with this
// object.
class Child {
 public:
  // `environment` is all that it gets, apart from PATH, the sanitizers' options and a
  // temporary state folder.
  Child(const std::filesystem::path& program, std::vector<std::string> arguments,
        std::string_view input = "", std::vector<std::string> environment = {});
  ~Child();

  pid_t pid() const { return pid_; }
  std::string OutputSoFar() const { return Slurp(folder_ / "out"); }
  Outcome Wait();

 private:
  TempDir folder_;
  pid_t pid_ = 0;
};

// Waits for a worker's ready line, and returns the address of "grpc" or "http" in it.
std::string AwaitAddress(const Child& child, const std::string& kind = "grpc");

}  // namespace kvrelay::test
