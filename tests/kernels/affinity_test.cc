#include "kernels/cpu/affinity.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <latch>
#include <string>
#include <thread>

#include "kernels/cpu/thread_pool.h"

namespace kvrelay {
namespace {

// A sysfs with two nodes. Each has two cores, and CPUs n and n + 4 are siblings.
class InventedSysfsTest : public testing::Test {
 protected:
  InventedSysfsTest() {
    for (int id = 0; id < 8; ++id) {
      const std::filesystem::path cpu = sysfs_ / "cpu" / ("cpu" + std::to_string(id));
      const std::string node = "node" + std::to_string(id % 4 / 2);
      for (const auto& folder : {cpu / "topology", cpu / node, sysfs_ / "node" / node}) {
        std::filesystem::create_directories(folder);
      }
      std::ofstream(cpu / "topology/thread_siblings_list") << id % 4 << "," << id % 4 + 4 << "\n";
    }
  }
  ~InventedSysfsTest() override { std::filesystem::remove_all(sysfs_); }

  NodeClaim Claim(int num_threads) const {
    return ClaimNodes(sysfs_, ReadTopology(sysfs_, std::vector{0, 1, 2, 3}), num_threads);
  }

  const std::filesystem::path sysfs_ = testing::TempDir() + "sysfs-" + std::to_string(getpid());
};

TEST_F(InventedSysfsTest, ReadsCoresAndNodesAndMakesDoWithoutThem) {
  EXPECT_EQ(ReadTopology(sysfs_, std::vector{1, 5, 6, 9}),
            (std::vector<Cpu>{{1, 1, 0}, {5, 1, 0}, {6, 2, 1}, {9, 9, 0}}));
}

TEST_F(InventedSysfsTest, NoTwoClaimsHaveTheSameNode) {
  NodeClaim first = Claim(2);
  const NodeClaim second = Claim(1);
  EXPECT_EQ(first.nodes, std::set{0});
  EXPECT_EQ(second.nodes, std::set{1});
  EXPECT_TRUE(Claim(1).nodes.empty());

  first = {};
  EXPECT_TRUE(Claim(3).nodes.empty());
  EXPECT_EQ(Claim(2).nodes, std::set{0});
}

std::set<int> OwnCpuIds() {
  std::set<int> ids;
  for (const Cpu& cpu : AllowedCpus()) ids.insert(cpu.id);
  return ids;
}

void RunOnlyOn(const std::set<int>& ids) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int id : ids) CPU_SET(id, &mask);
  ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
}

// Runs on two of the machine's CPUs, with a pool of two threads.
class PlacedPoolTest : public testing::Test {
 protected:
  void SetUp() override {
    if (original_.size() < 2) GTEST_SKIP() << "needs two CPUs";
    first_ = *original_.begin();
    second_ = *original_.rbegin();
    RunOnlyOn({first_, second_});
  }
  void TearDown() override { RunOnlyOn(original_); }

  template <class Body>
  void OnWorker(const Body& body) {
    std::latch both_present(2);
    pool_.Run(2, [&](int /*task*/, int thread) {
      both_present.arrive_and_wait();
      if (thread == 1) body();
    });
  }

  std::set<int> CpusOfWorker() {
    std::set<int> ids;
    OnWorker([&] { ids = OwnCpuIds(); });
    return ids;
  }

  const std::set<int> original_ = OwnCpuIds();
  int first_ = 0;
  int second_ = 0;
  ThreadPool pool_{2};
};

TEST_F(PlacedPoolTest, TheWorkerMovesOutOfTheCallersWayAndTheCallerStaysFree) {
  pool_.SpreadOverCores();
  EXPECT_EQ(CpusOfWorker().size(), 1);
  EXPECT_EQ(OwnCpuIds(), (std::set{first_, second_}));
  for (int round = 0; round < 2; ++round) {
    RunOnlyOn({second_});
    EXPECT_EQ(CpusOfWorker(), std::set{first_});
    RunOnlyOn({first_});
    EXPECT_EQ(CpusOfWorker(), std::set{second_});
  }
}

TEST_F(PlacedPoolTest, AMaskThatIsSetFromOutsideLaterStands) {
  pool_.SpreadOverCores();
  RunOnlyOn({first_});
  OnWorker([&] { RunOnlyOn({first_, second_}); });
  RunOnlyOn({second_});
  EXPECT_EQ(CpusOfWorker(), (std::set{first_, second_}));
}

TEST_F(PlacedPoolTest, MoreThreadsThanCpusAreLeftAlone) {
  RunOnlyOn({first_});
  pool_.SpreadOverCores();
  EXPECT_EQ(CpusOfWorker(), original_);
}

}  // namespace
}  // namespace kvrelay
