#include "kernels/cpu/topology.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace kvrelay {
namespace {

using CpuSets = std::vector<std::vector<int>>;

// Numbered as Linux does on x86: the first CPU of every core, and then their siblings.
std::vector<Cpu> InventMachine(int num_nodes, int cores_per_node, int cpus_per_core) {
  const int num_cores = num_nodes * cores_per_node;
  std::vector<Cpu> cpus(static_cast<size_t>(num_cores) * cpus_per_core);
  for (int id = 0; id < std::ssize(cpus); ++id) {
    cpus[id] = {.id = id, .core = id % num_cores, .node = id % num_cores / cores_per_node};
  }
  return cpus;
}

TEST(DivideCpusTest, DealsOutWholeCoresInTurn) {
  const std::vector<Cpu> cpus = InventMachine(1, 4, 2);
  EXPECT_EQ(DivideCpus(cpus, 2), (CpuSets{{0, 4, 2, 6}, {1, 5, 3, 7}}));
  EXPECT_EQ(DivideCpus(cpus, 4), (CpuSets{{0, 4}, {1, 5}, {2, 6}, {3, 7}}));
}

TEST(DivideCpusTest, SplitsOnlyAsManyCoresAsItMust) {
  EXPECT_EQ(DivideCpus(InventMachine(1, 3, 2), 4), (CpuSets{{0}, {1, 4}, {2, 5}, {3}}));
}

TEST(DivideCpusTest, CopesWithCoresThatHaveOnlyOneAllowedCpu) {
  const std::vector<Cpu> cpus = {{.id = 2, .core = 2}, {.id = 3, .core = 3}, {.id = 11, .core = 3}};
  EXPECT_EQ(DivideCpus(cpus, 2), (CpuSets{{2}, {3, 11}}));
  EXPECT_EQ(DivideCpus(cpus, 3), (CpuSets{{2}, {3}, {11}}));
  EXPECT_EQ(DivideCpus(cpus, 4), CpuSets{});
}

TEST(DivideCpusTest, UsesEveryCpuOnceAndLoadsTheCoresEvenly) {
  for (const int cpus_per_core : {1, 2, 4}) {
    const std::vector<Cpu> cpus = InventMachine(2, 5, cpus_per_core);
    for (int num_threads = 1; num_threads <= std::ssize(cpus); ++num_threads) {
      const CpuSets sets = DivideCpus(cpus, num_threads);
      ASSERT_EQ(sets.size(), num_threads);
      std::vector<int> uses(cpus.size());
      std::map<int, std::set<int>> threads_of_core, cores_of_thread;
      for (int thread = 0; thread < num_threads; ++thread) {
        for (const int id : sets[thread]) {
          ++uses.at(id);
          threads_of_core[cpus[id].core].insert(thread);
          cores_of_thread[thread].insert(cpus[id].core);
        }
      }
      EXPECT_EQ(uses, std::vector<int>(cpus.size(), 1));
      for (const auto& [core, threads] : threads_of_core) {
        EXPECT_LE(threads.size(), (num_threads + 9) / 10);
      }
      // So k workers with these sets double up on a core only if they leave none idle.
      for (int thread = 0; thread < num_threads; ++thread) {
        EXPECT_GE(cores_of_thread[thread].size(), std::max(1, 10 / num_threads));
        EXPECT_LE(cores_of_thread[thread].size(), (9 + num_threads) / num_threads);
      }
    }
  }
}

TEST(ChooseNodesTest, TakesAnotherNodeBeforeAnySibling) {
  const std::vector<Cpu> cpus = InventMachine(3, 4, 2);
  EXPECT_EQ(ChooseNodes(cpus, 4, {}), (std::set{0}));
  EXPECT_EQ(ChooseNodes(cpus, 5, {}), (std::set{0, 1}));
  EXPECT_EQ(ChooseNodes(cpus, 100, {}), (std::set{0, 1, 2}));
}

TEST(ChooseNodesTest, PrefersTheNodeWithTheMostAllowedCores) {
  std::vector<Cpu> cpus = InventMachine(2, 4, 1);
  cpus.erase(cpus.begin(), cpus.begin() + 2);
  EXPECT_EQ(ChooseNodes(cpus, 3, {}), (std::set{1}));
}

TEST(ChooseNodesTest, ChoosesNoneIfTheFreeNodesAreTooSmall) {
  const std::vector<Cpu> cpus = InventMachine(2, 4, 2);
  EXPECT_EQ(ChooseNodes(cpus, 4, {0}), (std::set{1}));
  EXPECT_EQ(ChooseNodes(cpus, 5, {0}), std::set<int>{});
  EXPECT_EQ(ChooseNodes({}, 1, {}), std::set<int>{});
}

}  // namespace
}  // namespace kvrelay
