#include "kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <latch>
#include <thread>

namespace kvrelay {
namespace {

TEST(ThreadPoolTest, RunsEachTaskOnceAndNeverTwoAsOneThread) {
  for (const int num_threads : {1, 2, 9}) {
    ThreadPool pool(num_threads);
    std::vector<std::atomic<bool>> busy(num_threads);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(job % 23);
      pool.Run(job % 23, [&](int task, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++runs.at(task);
        busy.at(thread) = false;
      });
      ASSERT_EQ(runs, std::vector<int>(job % 23, 1));
    }
  }
}

TEST(ThreadPoolTest, SleepingWorkersAllWakeAndWakeASleepingCaller) {
  constexpr std::chrono::milliseconds kPastSpinning{3};
  ThreadPool pool(4);
  for (int job = 0; job < 5; ++job) {
    std::this_thread::sleep_for(kPastSpinning);
    std::latch all_present(4);
    std::atomic<int> num_finished = 0;
    pool.Run(4, [&](int /*task*/, int thread) {
      all_present.arrive_and_wait();
      if (thread != 0) std::this_thread::sleep_for(kPastSpinning);
      ++num_finished;
    });
    ASSERT_EQ(num_finished, 4);
  }
}

TEST(ThreadPoolTest, IdleWorkersStopUsingTheProcessor) {
  ThreadPool pool(4);
  pool.Run(4, [](int /*task*/, int /*thread*/) {});
  // Workers that kept spinning would use much of every one of these spells.
  std::clock_t least = CLOCKS_PER_SEC;
  for (int spell = 0; spell < 5; ++spell) {
    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    least = std::min(least, std::clock() - start);
  }
  EXPECT_LT(least, CLOCKS_PER_SEC / 200);
}

TEST(ThreadPoolTest, SharesOnlyWorkThatIsWorthIt) {
  ThreadPool pool(4);
  EXPECT_EQ(pool.NumTasksFor(1000), 1);
  EXPECT_GE(pool.NumTasksFor(1'000'000), 4);
  for (const int64_t cycles_each : {1, 1'000'000}) {
    std::vector<int> runs(101);
    pool.ForEach(101, cycles_each, [&](int i) { ++runs.at(i); });
    EXPECT_EQ(runs, std::vector<int>(101, 1));
  }
}

}  // namespace
}  // namespace kvrelay
