#include "kernels/cpu/topology.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <string>
#include <utility>

namespace kvrelay {
namespace {

// A CPU's folder has a link such as "node1".
int ReadNodeOfCpu(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end;
       it.increment(error)) {
    const std::string name = it->path().filename();
    int node = 0;
    if (name.starts_with("node") &&
        std::from_chars(name.data() + 4, name.data() + name.size(), node).ec == std::errc()) {
      return node;
    }
  }
  return 0;
}

// The ids of each core's CPUs, by node and core.
std::map<std::pair<int, int>, std::vector<int>> GroupByCore(std::span<const Cpu> cpus) {
  std::map<std::pair<int, int>, std::vector<int>> cores;
  for (const Cpu& cpu : cpus) cores[{cpu.node, cpu.core}].push_back(cpu.id);
  return cores;
}

}  // namespace

std::vector<Cpu> ReadTopology(const std::filesystem::path& sysfs, std::span<const int> ids) {
  std::vector<Cpu> cpus;
  for (const int id : ids) {
    const std::filesystem::path folder = sysfs / "cpu" / ("cpu" + std::to_string(id));
    // A core is named after its first CPU, because core_id repeats from one socket to the next.
    int core = 0;
    if (!(std::ifstream(folder / "topology/thread_siblings_list") >> core)) core = id;
    cpus.push_back({.id = id, .core = core, .node = ReadNodeOfCpu(folder)});
  }
  return cpus;
}

std::set<int> NodesOf(std::span<const Cpu> cpus) {
  std::set<int> nodes;
  for (const Cpu& cpu : cpus) nodes.insert(cpu.node);
  return nodes;
}

std::set<int> ChooseNodes(std::span<const Cpu> cpus, int num_threads, const std::set<int>& taken) {
  const auto cores = GroupByCore(cpus);
  std::map<int, int> num_free_cores;  // By node.
  for (const auto& [place, ids] : cores) {
    if (!taken.contains(place.first)) ++num_free_cores[place.first];
  }
  std::set<int> chosen;
  for (int num_missing = std::min<int>(num_threads, cores.size()); num_missing > 0;) {
    if (num_free_cores.empty()) return {};
    const auto largest =
        std::ranges::max_element(num_free_cores, {}, [](const auto& node) { return node.second; });
    chosen.insert(largest->first);
    num_missing -= largest->second;
    num_free_cores.erase(largest);
  }
  return chosen;
}

std::vector<std::vector<int>> DivideCpus(std::span<const Cpu> cpus, int num_threads) {
  if (num_threads > std::ssize(cpus)) return {};
  std::vector<std::vector<int>> shares;
  for (auto& [place, ids] : GroupByCore(cpus)) shares.push_back(std::move(ids));

  // While the shares are too few, each core in turn gives up one sibling as a share of its own.
  const size_t num_cores = shares.size();
  for (size_t core = 0; std::ssize(shares) < num_threads; core = (core + 1) % num_cores) {
    if (shares[core].size() == 1) continue;
    const int sibling = shares[core].back();
    shares[core].pop_back();
    shares.push_back({sibling});
  }

  std::vector<std::vector<int>> sets(num_threads);
  for (size_t i = 0; i < shares.size(); ++i) {
    std::vector<int>& set = sets[i % num_threads];
    set.insert(set.end(), shares[i].begin(), shares[i].end());
  }
  return sets;
}

}  // namespace kvrelay
