// How attention is divided among the blocks of a card with 132 multiprocessors.
#include "kernels/cuda/segment_planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

namespace kvrelay::cuda {
namespace {

constexpr int kPlannedPageSize = 16;
constexpr SegmentSizes kEightBSizes = {.max_rows = 16, .min_slots = 96, .num_wanted = 99};

class SegmentPlannerTest : public ::testing::Test {
 protected:
  // The first `num_shared` slots are in pages that all sequences have in common.
  void Add(int num_past, int num_rows = 1, int num_shared = 0) {
    std::vector<PageId>& pages = tables_.emplace_back(num_past / kPlannedPageSize);
    for (int i = 0; i < std::ssize(pages); ++i) {
      pages[i] = i < num_shared / kPlannedPageSize ? i : next_page_++;
    }
    planner_.Add(std::ssize(rows_), num_rows, pages);
    for (int i = 0; i < num_rows; ++i) rows_.push_back({.mask = {num_past + i}});
  }

  std::span<const Segment> Plan() { return planner_.Plan(rows_, kPlannedPageSize); }

  // The slots that each segment reads.
  std::vector<double> PlannedLengths() {
    std::vector<double> lengths;
    for (const Segment& each : Plan()) {
      lengths.push_back(1.0 * (each.end_slot - each.first_slot) / each.num_splits);
    }
    return lengths;
  }

  SegmentPlanner planner_{kEightBSizes};
  std::vector<RowPlace> rows_;
  std::deque<std::vector<PageId>> tables_;
  PageId next_page_ = 1 << 20;
};

double TotalOf(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

TEST_F(SegmentPlannerTest, OneLongSequenceAmongShortOnesGivesNoBlockTwiceTheMeanWork) {
  for (const int num_short : {128, 500, 2048}) {
    rows_.clear();
    for (int i = 0; i < 64; ++i) Add(i == 17 ? 32768 : num_short);
    const std::vector<double> lengths = PlannedLengths();
    EXPECT_LT(std::ranges::max(lengths), 2 * TotalOf(lengths) / std::ssize(lengths)) << num_short;
  }
}

TEST_F(SegmentPlannerTest, DraftsAndAShortTurnReadALongHistoryOnceAndFillTheDevice) {
  Add(32768, /*num_rows=*/16);
  const std::vector<double> lengths = PlannedLengths();
  EXPECT_NEAR(TotalOf(lengths), 32768 + 16, 0.01);
  EXPECT_GE(std::ssize(lengths), kEightBSizes.num_wanted - 1);
}

TEST_F(SegmentPlannerTest, ForksReadTheirSharedPagesOnceDespiteANeighbourThatSharesLittle) {
  for (int i = 0; i < 8; ++i) Add(32768 + 9, 1, /*num_shared=*/32768);
  Add(999, 1, /*num_shared=*/512);
  EXPECT_NEAR(TotalOf(PlannedLengths()), 32768 + 8 * 10 + 1000, 0.01);
}

TEST_F(SegmentPlannerTest, AnyBatchIsCoveredExactlyOnceWithinTheReservedMemory) {
  std::minstd_rand random(1);
  for (int turn = 0; turn < 300; ++turn) {
    rows_.clear();
    const int num_sequences = 1 + static_cast<int>(random() % 40);
    for (int s = 0; s < num_sequences; ++s) {
      const int num_past = static_cast<int>(random() % (random() % 4 == 0 ? 40000 : 600));
      Add(num_past, random() % 3 == 0 ? 1 + static_cast<int>(random() % 40) : 1,
          turn % 2 == 0 ? num_past : 0);
    }
    const std::span<const Segment> segments = Plan();
    std::vector<std::vector<Segment>> of_rows(rows_.size());
    for (const Segment& each : segments) {
      ASSERT_LE(each.num_rows, kEightBSizes.max_rows);
      for (int i = 0; i < each.num_rows; ++i) of_rows[each.first_row + i].push_back(each);
    }
    int64_t num_partials = 0;
    for (size_t row = 0; row < rows_.size(); ++row) {
      std::vector<Segment>& own = of_rows[row];
      std::ranges::sort(own, {}, [](const Segment& s) { return s.first_partial + s.split; });
      ASSERT_EQ(std::ssize(own), rows_[row].num_partials);
      int end = 0;
      for (int i = 0; i < std::ssize(own); ++i) {
        ASSERT_EQ(own[i].first_partial + own[i].split, i);
        if (own[i].split == 0) {
          ASSERT_EQ(own[i].first_slot, std::exchange(end, own[i].end_slot));
        }
      }
      ASSERT_GT(end, rows_[row].mask.slot);
      if (own.size() > 1) num_partials += std::ssize(own);
    }
    ASSERT_LE(std::ssize(segments), kEightBSizes.MaxSegments(std::ssize(rows_)));
    ASSERT_LE(num_partials, kEightBSizes.MaxPartials(std::ssize(rows_)));
  }
}

TEST(DivisorTest, GivesTheQuotientUpToTheLargestSlot) {
  for (const int divisor : {1, 2, 3, 5, 7, 16, 17, 48, 255, 1000, 65535}) {
    for (const int near : {0, 1 << 16, INT32_MAX - 70000}) {
      for (int number = near; number < near + 70000; number += 1 + divisor / 999) {
        ASSERT_EQ(Divisor(divisor).Divide(number), number / divisor);
        if (number > INT32_MAX - 100) break;
      }
    }
  }
}

}  // namespace
}  // namespace kvrelay::cuda
