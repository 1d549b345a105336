#include "kernels/cpu/peer_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <limits>
#include <set>
#include <string_view>
#include <utility>

namespace kvrelay {
namespace {

// A busy worker has a descriptor for each connection. Its weights came first, and have low numbers.
constexpr size_t kMaxDescriptorsSearched = 1024;

// The first entries whose names are numbers. A folder that vanishes or is forbidden has none.
std::vector<std::filesystem::path> NumberedEntries(
    const std::filesystem::path& folder, size_t max_count = std::numeric_limits<size_t>::max()) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end;
       !error && it != end && entries.size() < max_count; it.increment(error)) {
    if (it->path().filename().native().find_first_not_of("0123456789") == std::string::npos) {
      entries.push_back(it->path());
    }
  }
  return entries;
}

bool IsPeerProcess(const std::filesystem::path& process) {
  struct stat status {};
  if (stat(process.c_str(), &status) != 0 || status.st_uid != geteuid()) return false;
  constexpr std::string_view kPrefix = "kvrelay";
  std::string start(kPrefix.size(), '\0');
  const Descriptor name(open((process / "comm").c_str(), O_RDONLY | O_CLOEXEC));
  return name && read(name.get(), start.data(), start.size()) > 0 && start == kPrefix;
}

std::string LinkOfDescriptor(const Descriptor& file) {
  return "/proc/self/fd/" + std::to_string(file.get());
}

bool LinksToMemoryFile(const std::filesystem::path& link, const std::string& name) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link, ignored).native() == "/memfd:" + name + " (deleted)";
}

}  // namespace

std::vector<Descriptor> OpenPeerFiles(const std::string& name) {
  std::vector<std::filesystem::path> processes = NumberedEntries("/proc");
  std::erase_if(processes, [](const auto& process) { return !IsPeerProcess(process); });
  processes.emplace_back("/proc/self");

  std::vector<Descriptor> files;
  std::set<ino_t> seen;
  for (const std::filesystem::path& process : processes) {
    for (const auto& link : NumberedEntries(process / "fd", kMaxDescriptorsSearched)) {
      if (!LinksToMemoryFile(link, name)) continue;
      // The holder may have reused the number by now, perhaps for a pipe or a device. O_PATH takes
      // hold of the file without opening it, so that it can be checked first.
      const Descriptor held(open(link.c_str(), O_PATH | O_CLOEXEC));
      struct stat status {};
      if (!held || !LinksToMemoryFile(LinkOfDescriptor(held), name) ||
          fstat(held.get(), &status) != 0 || status.st_uid != geteuid() ||
          !seen.insert(status.st_ino).second) {
        continue;
      }
      if (Descriptor file = ReopenReadOnly(held)) files.push_back(std::move(file));
    }
  }
  return files;
}

Descriptor ReopenReadOnly(const Descriptor& file) {
  return Descriptor(open(LinkOfDescriptor(file).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

}  // namespace kvrelay
