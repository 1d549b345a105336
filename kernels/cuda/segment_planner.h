// Divides the attention of a batch into pieces of similar size, one for each thread block.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/attention_launches.h"

namespace kvrelay::cuda {

// How one attention kernel wants its work cut.
struct SegmentSizes {
  int max_rows = 1;    // In a segment.
  int min_slots = 1;   // A sequence is not cut into segments shorter than this.
  int num_wanted = 1;  // The segments that keep the device busy.

  // Upper bounds for a batch. A row is in a tile of its own sequence and perhaps in a shared one,
  // which has at least two rows. Cutting the tiles adds no more than num_wanted segments.
  int64_t MaxSegments(int64_t num_rows) const { return num_rows + num_rows / 2 + num_wanted; }
  int64_t MaxPartials(int64_t num_rows) const {
    return 2 * num_rows + num_wanted * std::min<int64_t>(num_rows, max_rows);
  }
};

// Plans one kernel's share of a batch.
//
// Consecutive rows that read the same pages form a tile, whose KV is read once for all of them.
// Those are the rows of one sequence, or of neighbouring sequences with a common prefix, such as
// forks. Each tile is then cut along its KV, into segments that are about as long as those of every
// other tile.
class SegmentPlanner {
 public:
  explicit SegmentPlanner(const SegmentSizes& sizes) : sizes_(sizes) {}

  const SegmentSizes& sizes() const { return sizes_; }

  // Adds a sequence, whose rows follow those that were added before. `past_pages` are its pages
  // that hold only earlier tokens.
  void Add(int first_row, int num_rows, std::span<const PageId> past_pages);

  // Returns the segments of the sequences added since the last call, the longest first. Sets the
  // RowPlace::num_partials of their rows.
  std::span<const Segment> Plan(std::span<RowPlace> rows, int page_size);

 private:
  struct SequenceRows {
    int first_row;
    int num_rows;
    std::span<const PageId> past_pages;
  };

  // Adds the tiles of the first of `sequences`, and of those after it that share a prefix with it.
  // Returns how many sequences that covers.
  size_t AddTiles(std::span<const SequenceRows> sequences, std::span<const RowPlace> rows,
                  int page_size);

  const SegmentSizes sizes_;
  std::vector<SequenceRows> sequences_;
  std::vector<Segment> tiles_;
  std::vector<Segment> segments_;
};

}  // namespace kvrelay::cuda
