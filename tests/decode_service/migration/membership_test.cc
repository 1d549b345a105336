#include "decode_service/migration/membership.h"

#include <gtest/gtest.h>

namespace kvrelay::test {
namespace {

using std::chrono::seconds;

TEST(MembershipTest, APeerThatLeavesWithItsSessionsIsMissedUntilAnotherJoinsOrTimePasses) {
  using Addresses = std::vector<std::string>;
  const TimePoint now = Clock::now();
  Membership membership;
  EXPECT_EQ(membership.Update({"a", "b", "c"}, now), Addresses());
  membership.NoteDrained("c", now);
  EXPECT_EQ(membership.Update({"a"}, now), Addresses{"b"});
  EXPECT_EQ(membership.Update({"a", "d"}, now), Addresses());
  EXPECT_EQ(membership.Update({"a"}, now), Addresses{"d"});
  EXPECT_EQ(membership.Update({"a"}, now + Membership::kMemory + seconds(1)), Addresses());
}

}  // namespace
}  // namespace kvrelay::test
