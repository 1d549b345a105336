#include "common/transfer/nccl/communicator_table.h"

#include <gmock/gmock.h>

#include <chrono>

#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using std::chrono::seconds;

TEST(CommunicatorTableTest, OnlyACommunicatorThatHasLongBeenIdleMakesWay) {
  CommunicatorTable table(2, seconds(1));
  const auto add = [&](const char* peer, int second) {
    return table.Add(std::make_shared<PeerCommunicator>(peer, /*id=*/0),
                     TimePoint(seconds(second)));
  };
  EXPECT_TRUE(add("a", 0)->empty());
  EXPECT_TRUE(add("b", 1)->empty());
  EXPECT_THAT(add("c", 59), FailsWith("--max-links"));
  table.Find("a", TimePoint(seconds(60)));
  EXPECT_EQ(add("c", 61)->at(0)->peer, "b");
  EXPECT_EQ(add("c", 62)->at(0)->peer, "c");
}

TEST(CommunicatorTableTest, ACommunicatorCountsAsItsLanesOnOneRank) {
  CommunicatorTable table(4, seconds(1));
  const auto add = [&](const char* peer, Lanes lanes, int second = 0) {
    return table.Add(std::make_shared<PeerCommunicator>(peer, /*id=*/0, lanes),
                     TimePoint(seconds(second)));
  };
  EXPECT_THAT(add("a", {1, 8}), FailsWith("--max-links"));
  EXPECT_OK(add("b", {2, 3}));
  EXPECT_THAT(add("c", {2, 4}), FailsWith("--max-links"));
  EXPECT_OK(add("d", {2, 1}));
  EXPECT_THAT(add("d", {2, 4}), FailsWith("--max-links"));
  EXPECT_EQ(add("e", {1, 4}, /*second=*/60)->size(), 2);
}

TEST(CommunicatorTableTest, TheBackoffDoublesUntilATransferWorks) {
  CommunicatorTable table(1, seconds(3));
  const auto backoff = [&] {
    table.NoteFailure("a", {});
    int waited = 0;
    while (!table.MayTry("a", TimePoint(seconds(waited)))) ++waited;
    return waited;
  };
  for (const int expected : {3, 6, 12, 24, 48, 96, 192, 384, 600, 600})
    EXPECT_EQ(backoff(), expected);
  EXPECT_TRUE(table.MayTry("b", {}));
  table.NoteSuccess("a");
  EXPECT_EQ(backoff(), 3);
}

}  // namespace
}  // namespace kvrelay::test
