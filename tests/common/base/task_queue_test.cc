#include "common/base/task_queue.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace kvrelay::test {
namespace {

TEST(TaskQueueTest, APosterThatWaitsForRoomStaysWithinItsBoundAndLosesNoTask) {
  constexpr int kNumTasks = 20;
  constexpr int kBound = 3;
  TaskQueue queue;
  int num_run = 0;
  const std::jthread poster([&] {
    for (int i = 0; i < kNumTasks; ++i)
      queue.PostWhenRoom(kBound, [&, i] { EXPECT_EQ(num_run++, i); });
  });
  while (num_run < kNumTasks) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // Lets the poster run ahead.
    const int num_before = num_run;
    queue.RunAll();
    EXPECT_LE(num_run - num_before, kBound);
  }
}

}  // namespace
}  // namespace kvrelay::test
