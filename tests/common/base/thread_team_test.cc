#include "common/base/thread_team.h"

#include <gmock/gmock.h>

#include <latch>
#include <set>

namespace kvrelay::test {
namespace {

TEST(ThreadTeamTest, MembersRunAtOnceEachAlwaysOnItsOwnThread) {
  ThreadTeam team(3);
  std::vector<std::set<std::thread::id>> threads(3);
  for (int task = 0; task < 50; ++task) {
    std::latch all_there(3);
    team.Run([&](int member) {
      all_there.arrive_and_wait();
      threads[member].insert(std::this_thread::get_id());
    });
  }
  EXPECT_THAT(threads, testing::Each(testing::SizeIs(1)));
  EXPECT_TRUE(threads[0].contains(std::this_thread::get_id()));
}

}  // namespace
}  // namespace kvrelay::test
