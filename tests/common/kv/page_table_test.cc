#include "common/kv/page_table.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <optional>

#include "tests/common/kv/ops.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAreArray;

constexpr int kPageSize = 16;

class PageTableTest : public ::testing::Test {
 protected:
  PageTable Computed(const std::vector<Token>& tokens) {
    PageTable table = kv_.Match(tokens);
    EXPECT_EQ(table.Reserve(tokens.size() - table.num_tokens()), Grant::kOk);
    table.Publish(tokens);
    return table;
  }

  void TearDown() override { kv_.CheckInvariants(); }

  KvManager kv_{{.num_pages = 8, .page_size = kPageSize}};
};

TEST_F(PageTableTest, AForkTakesNoPage) {
  const PageTable parent = Computed(SomeTokens(40));
  const PageTable fork = parent.Fork();
  EXPECT_THAT(fork.pages(), ElementsAreArray(parent.pages()));
  EXPECT_EQ(kv_.counts().num_in_use, 3);
  EXPECT_EQ(kv_.counts().num_shared, 3);
}

TEST_F(PageTableTest, AppendingToAForkCopiesOnlyTheSharedLastPage) {
  const PageTable parent = Computed(SomeTokens(17));
  PageTable fork = parent.Fork();
  ASSERT_EQ(fork.Reserve(1), Grant::kOk);
  const std::vector<CopyOp> copies = TakeCopies(kv_);
  ASSERT_EQ(copies.size(), 1);
  EXPECT_EQ(copies[0].from, parent.pages()[1]);
  EXPECT_EQ(copies[0].to, fork.pages()[1]);
  EXPECT_NE(fork.pages()[1], parent.pages()[1]);
  EXPECT_EQ(fork.pages()[0], parent.pages()[0]);
}

TEST_F(PageTableTest, AppendingAtAPageBoundaryCopiesNothing) {
  const PageTable parent = Computed(SomeTokens(16));
  PageTable fork = parent.Fork();
  ASSERT_EQ(fork.Reserve(1), Grant::kOk);
  EXPECT_FALSE(kv_.has_ops());
}

TEST_F(PageTableTest, ForksOfForksCanBeFreedInEveryOrder) {
  for (const int length : {15, 16, 17}) {
    std::vector<int> order = {0, 1, 2, 3};
    do {
      std::optional<PageTable> family[4] = {Computed(SomeTokens(length))};
      family[1] = family[0]->Fork();
      family[2] = family[1]->Fork();
      family[3] = family[0]->Fork();
      ASSERT_EQ(family[2]->Reserve(2), Grant::kOk);
      for (const int member : order) {
        ASSERT_GT(kv_.counts().num_in_use, 0);
        family[member].reset();
        kv_.CheckInvariants();
      }
      ASSERT_EQ(kv_.num_available_pages(), 8);
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST_F(PageTableTest, AReservationThatDoesNotFitChangesNothing) {
  PageTable table = Computed(SomeTokens(100));
  EXPECT_EQ(table.Reserve(29), Grant::kNoPages);
  EXPECT_EQ(table.num_tokens(), 100);
  EXPECT_EQ(table.Reserve(28), Grant::kOk);
}

TEST_F(PageTableTest, OnlyWholePublishedPagesMatch) {
  const std::vector<Token> tokens = SomeTokens(48);
  PageTable writer = kv_.Match(tokens);
  ASSERT_EQ(writer.Reserve(48), Grant::kOk);
  EXPECT_EQ(kv_.Match(tokens).num_tokens(), 0);
  writer.Publish(std::span(tokens).first(47));
  EXPECT_EQ(kv_.Match(tokens).num_tokens(), 32);
}

TEST_F(PageTableTest, TheLeastRecentlyUsedPrefixLosesItsLastPageFirst) {
  const std::vector<Token> first = SomeTokens(64, 1), second = SomeTokens(64, 2);
  Computed(first);
  Computed(second);
  kv_.Match(first);
  Computed(SomeTokens(16, 3));
  EXPECT_EQ(kv_.counts().num_evictions, 1);
  EXPECT_EQ(kv_.Match(first).num_tokens(), 64);
  EXPECT_EQ(kv_.Match(second).num_tokens(), 48);
}

TEST_F(PageTableTest, APageThatWasComputedAgainIsKeptOnce) {
  const std::vector<Token> tokens = SomeTokens(32);
  Computed(SomeTokens(16));
  {
    PageTable again = kv_.NewTable();
    ASSERT_EQ(again.Reserve(32), Grant::kOk);
    again.Publish(tokens);
  }
  EXPECT_EQ(kv_.counts().num_cached, 2);
  EXPECT_EQ(kv_.Match(tokens).num_tokens(), 32);
}

}  // namespace
}  // namespace kvrelay::test
