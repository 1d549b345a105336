// Runs the `kvrelay` beside this file, with this file's path as argv[0]. See multicall/main.cc.
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <string>

int main(int /*argc*/, char** argv) {
  std::error_code error;
  // The caller's argv[0] may be a link in another folder, and with another name.
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) {
    std::fprintf(stderr, "cannot read /proc/self/exe: %s\n", error.message().c_str());
    return 1;
  }
  std::string name = self;
  argv[0] = name.data();
  const std::filesystem::path multicall = self.parent_path() / "kvrelay";
  execv(multicall.c_str(), argv);
  std::perror(multicall.c_str());
  return 1;
}
