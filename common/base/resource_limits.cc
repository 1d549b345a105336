#include "common/base/resource_limits.h"

#include <absl/strings/str_split.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

// The numbers that a file starts with. "max", -1 and a missing file all give none.
std::vector<int64_t> ReadNumbers(const fs::path& path) {
  std::vector<int64_t> numbers;
  std::ifstream file(path);
  for (int64_t number = 0; file >> number && number > 0;) numbers.push_back(number);
  return numbers;
}

void ApplyGroup(const fs::path& group, ResourceLimits& limits) {
  std::vector<int64_t> quota_and_period;
  for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
    for (const int64_t number : ReadNumbers(group / name)) quota_and_period.push_back(number);
  }
  if (quota_and_period.size() == 2) {
    limits.num_cpus =
        std::clamp<int64_t>(quota_and_period[0] / quota_and_period[1], 1, limits.num_cpus);
  }
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (const int64_t size_bytes : ReadNumbers(group / name)) {
      limits.memory_bytes = std::min(limits.memory_bytes, size_bytes);
    }
  }
}

}  // namespace

ResourceLimits ApplyCgroupLimits(ResourceLimits machine, const fs::path& root) {
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "id:controllers:/path". Version 2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // Every ancestor's limit binds. A container may have its own group mounted as the top one.
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    ApplyGroup(group, machine);
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      ApplyGroup(group /= name, machine);
    }
  }
  return machine;
}

ResourceLimits DetectResourceLimits() {
  cpu_set_t cpus;
  const bool has_affinity = sched_getaffinity(0, sizeof cpus, &cpus) == 0;
  return ApplyCgroupLimits(
      {.num_cpus =
           has_affinity ? CPU_COUNT(&cpus) : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)),
       .memory_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)},
      "/");
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace kvrelay
