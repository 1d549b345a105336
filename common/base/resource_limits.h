#pragma once

#include <cstdint>
#include <filesystem>

namespace kvrelay {

struct ResourceLimits {
  int num_cpus = 0;
  int64_t memory_bytes = 0;
};

// What this process may use: the machine, narrowed by CPU affinity and by its cgroups.
ResourceLimits DetectResourceLimits();

// Narrows `machine` by the cgroups, v1 or v2, that the /proc and /sys under `root` describe.
// A fractional CPU quota rounds down, since a throttled thread holds up all the others.
ResourceLimits ApplyCgroupLimits(ResourceLimits machine, const std::filesystem::path& root);

// Lets the process open as many files and sockets as its hard limit allows.
void RaiseDescriptorLimit();

}  // namespace kvrelay
