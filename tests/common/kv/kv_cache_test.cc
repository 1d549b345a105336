#include "common/kv/kv_cache.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <optional>

#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAreArray;
using ::testing::IsEmpty;

constexpr int kPageSize = 16;

class KvCacheTest : public ::testing::Test {
 protected:
  PageTable Computed(const std::vector<Token>& tokens) {
    PageTable sequence = cache_.Match(tokens);
    EXPECT_EQ(sequence.Reserve(tokens.size() - sequence.num_tokens(), copies_), Grant::kOk);
    sequence.Publish(tokens);
    return sequence;
  }

  void TearDown() override { cache_.CheckInvariants(); }

  KvCache cache_{/*num_pages=*/8, kPageSize};
  std::vector<PageCopy> copies_;
};

TEST_F(KvCacheTest, AForkTakesNoPage) {
  const PageTable parent = Computed(SomeTokens(40));
  const PageTable fork = parent.Fork();
  EXPECT_THAT(fork.pages(), ElementsAreArray(parent.pages()));
  EXPECT_EQ(cache_.counts().num_in_use, 3);
  EXPECT_EQ(cache_.counts().num_shared, 3);
}

TEST_F(KvCacheTest, AppendingToAForkCopiesOnlyTheSharedLastPage) {
  const PageTable parent = Computed(SomeTokens(17));
  PageTable fork = parent.Fork();
  ASSERT_EQ(fork.Reserve(1, copies_), Grant::kOk);
  ASSERT_EQ(copies_.size(), 1);
  EXPECT_EQ(copies_[0].from, parent.pages()[1]);
  EXPECT_EQ(copies_[0].to, fork.pages()[1]);
  EXPECT_NE(fork.pages()[1], parent.pages()[1]);
  EXPECT_EQ(fork.pages()[0], parent.pages()[0]);
}

TEST_F(KvCacheTest, AppendingAtAPageBoundaryCopiesNothing) {
  const PageTable parent = Computed(SomeTokens(16));
  PageTable fork = parent.Fork();
  ASSERT_EQ(fork.Reserve(1, copies_), Grant::kOk);
  EXPECT_THAT(copies_, IsEmpty());
}

TEST_F(KvCacheTest, ForksOfForksCanBeFreedInEveryOrder) {
  for (const int length : {15, 16, 17}) {
    std::vector<int> order = {0, 1, 2, 3};
    do {
      std::optional<PageTable> family[4] = {Computed(SomeTokens(length))};
      family[1] = family[0]->Fork();
      family[2] = family[1]->Fork();
      family[3] = family[0]->Fork();
      ASSERT_EQ(family[2]->Reserve(2, copies_), Grant::kOk);
      for (const int member : order) {
        ASSERT_GT(cache_.counts().num_in_use, 0);
        family[member].reset();
        cache_.CheckInvariants();
      }
      ASSERT_EQ(cache_.num_available_pages(), 8);
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST_F(KvCacheTest, AReservationThatDoesNotFitChangesNothing) {
  PageTable sequence = Computed(SomeTokens(100));
  EXPECT_EQ(sequence.Reserve(29, copies_), Grant::kNoPages);
  EXPECT_EQ(sequence.num_tokens(), 100);
  EXPECT_EQ(sequence.Reserve(28, copies_), Grant::kOk);
}

TEST_F(KvCacheTest, OnlyWholePublishedPagesMatch) {
  const std::vector<Token> tokens = SomeTokens(48);
  PageTable writer = cache_.Match(tokens);
  ASSERT_EQ(writer.Reserve(48, copies_), Grant::kOk);
  EXPECT_EQ(cache_.Match(tokens).num_tokens(), 0);
  writer.Publish(std::span(tokens).first(47));
  EXPECT_EQ(cache_.Match(tokens).num_tokens(), 32);
}

TEST_F(KvCacheTest, TheLeastRecentlyUsedPrefixLosesItsLastPageFirst) {
  const std::vector<Token> first = SomeTokens(64, 1), second = SomeTokens(64, 2);
  Computed(first);
  Computed(second);
  cache_.Match(first);
  Computed(SomeTokens(16, 3));
  EXPECT_EQ(cache_.counts().num_evictions, 1);
  EXPECT_EQ(cache_.Match(first).num_tokens(), 64);
  EXPECT_EQ(cache_.Match(second).num_tokens(), 48);
}

TEST_F(KvCacheTest, APageThatWasComputedAgainIsKeptOnce) {
  const std::vector<Token> tokens = SomeTokens(32);
  Computed(SomeTokens(16));
  {
    PageTable again = cache_.Match({});
    ASSERT_EQ(again.Reserve(32, copies_), Grant::kOk);
    again.Publish(tokens);
  }
  EXPECT_EQ(cache_.counts().num_cached, 2);
  EXPECT_EQ(cache_.Match(tokens).num_tokens(), 32);
}

}  // namespace
}  // namespace kvrelay::test
