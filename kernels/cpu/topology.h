// The layout of a machine's CPUs, and which of them a worker's compute threads should use.
#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <vector>

namespace kvrelay {

// A logical CPU. SMT siblings have the same `core`.
struct Cpu {
  int id = 0;
  int core = 0;
  int node = 0;

  bool operator==(const Cpu&) const = default;
};

// Describes the CPUs `ids` from `sysfs`, which is laid out like /sys/devices/system. A CPU that it
// does not describe counts as a core of its own on node 0.
std::vector<Cpu> ReadTopology(const std::filesystem::path& sysfs, std::span<const int> ids);

std::set<int> NodesOf(std::span<const Cpu> cpus);

// The fewest NUMA nodes outside `taken` that have a core of `cpus` for each thread, or that have
// every core if the threads outnumber them. Empty if there are no such nodes.
std::set<int> ChooseNodes(std::span<const Cpu> cpus, int num_threads, const std::set<int>& taken);

// Divides all of `cpus` into one set of ids for each thread. Two threads share a core only if there
// are more threads than cores. Empty if there are more threads than CPUs.
//
// The sets are as large as they can be, so the scheduler can still keep the threads of several
// processes apart. Cores are dealt out in turn, so that where fast and slow cores are numbered in
// blocks, each set gets some of both.
std::vector<std::vector<int>> DivideCpus(std::span<const Cpu> cpus, int num_threads);

}  // namespace kvrelay
