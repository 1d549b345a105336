#include "kernels/cuda/segment_planner.h"

#include <algorithm>
#include <functional>

namespace kvrelay::cuda {
namespace {

int LengthOf(const Segment& segment) {
  return (segment.end_slot - segment.first_slot) / segment.num_splits;
}

Segment TileOf(std::span<const RowPlace> rows, int first_row, int num_rows, int first_slot,
               int end_slot) {
  int min_seen = INT32_MAX;
  for (const RowPlace& row : rows.subspan(first_row, num_rows)) {
    min_seen = std::min(min_seen, row.mask.size());
  }
  return {first_row, num_rows, first_slot, end_slot, min_seen};
}

}  // namespace

void SegmentPlanner::Add(int first_row, int num_rows, std::span<const PageId> past_pages) {
  sequences_.push_back({first_row, num_rows, past_pages});
}

size_t SegmentPlanner::AddTiles(std::span<const SequenceRows> sequences,
                                std::span<const RowPlace> rows, int page_size) {
  const SequenceRows& first = sequences.front();
  size_t count = 1;
  int end_row = first.first_row + first.num_rows, num_shared = 0;
  for (std::span<const PageId> shared = first.past_pages; count < sequences.size(); ++count) {
    const SequenceRows& next = sequences[count];
    if (next.first_row != end_row || end_row + next.num_rows - first.first_row > sizes_.max_rows) {
      break;
    }
    shared = {shared.begin(), std::ranges::mismatch(shared, next.past_pages).in1};
    // One sequence that shares little must not cost the others most of what they share.
    const int num_common = static_cast<int>(shared.size()) * page_size;
    if (num_common < std::max(sizes_.min_slots, num_shared / 2)) break;
    num_shared = num_common;
    end_row += next.num_rows;
  }
  if (num_shared > 0) {
    tiles_.push_back(TileOf(rows, first.first_row, end_row - first.first_row, 0, num_shared));
  }
  for (const SequenceRows& sequence : sequences.first(count)) {
    for (int done = 0; done < sequence.num_rows; done += sizes_.max_rows) {
      const int row = sequence.first_row + done;
      const int num_rows = std::min(sizes_.max_rows, sequence.num_rows - done);
      tiles_.push_back(
          TileOf(rows, row, num_rows, num_shared, rows[row + num_rows - 1].mask.slot + 1));
    }
  }
  return count;
}

std::span<const Segment> SegmentPlanner::Plan(std::span<RowPlace> rows, int page_size) {
  tiles_.clear();
  for (std::span<const SequenceRows> rest = sequences_; !rest.empty();) {
    rest = rest.subspan(AddTiles(rest, rows, page_size));
  }
  sequences_.clear();

  int64_t num_slots = 0;
  for (const Segment& tile : tiles_) num_slots += LengthOf(tile);
  const int64_t length =
      std::max<int64_t>(sizes_.min_slots, DivideUp(num_slots, sizes_.num_wanted));
  for (Segment& tile : tiles_) {
    tile.num_splits = std::max(1, static_cast<int>(LengthOf(tile) / length));
    tile.first_partial = rows[tile.first_row].num_partials;
    for (RowPlace& row : rows.subspan(tile.first_row, tile.num_rows)) {
      row.num_partials += tile.num_splits;
    }
  }
  // Blocks start in order, and one that starts late should end soon.
  std::ranges::sort(tiles_, std::greater(), LengthOf);
  segments_.clear();
  for (Segment tile : tiles_) {
    for (; tile.split < tile.num_splits; ++tile.split) segments_.push_back(tile);
  }
  return segments_;
}

}  // namespace kvrelay::cuda
