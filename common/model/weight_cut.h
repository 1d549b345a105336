// How tensor parallelism divides a matrix or a vector among ranks.
#pragma once

#include <vector>

#include "kernels/shard.h"

namespace kvrelay {

// Consecutive rows or columns that consist of equal heads. Each rank holds its Shard of them. In an
// MLP, every element of the width counts as a head.
struct HeadGroup {
  int num_heads = 0;
  int head_size = 1;
  bool may_be_copied = false;  // Whether there may be fewer heads than ranks.

  int size() const { return num_heads * head_size; }
};

// The default gives every rank all of it.
struct WeightCut {
  // The groups that make up the stacked rows, and the columns. An empty list leaves them whole. A
  // matrix has at most one group of columns.
  std::vector<HeadGroup> rows = {};
  std::vector<HeadGroup> cols = {};
  // Whether it is a bias of a result that is summed over the ranks. All but the first get zeros.
  bool is_added_once = false;
};

// The indices [first, first + count).
struct IndexRun {
  int first = 0;
  int count = 0;
};

// What `shard` holds of `size` rows or columns that consist of `groups`, in ascending order.
inline std::vector<IndexRun> RunsOfShard(const std::vector<HeadGroup>& groups, int size,
                                         Shard shard) {
  if (groups.empty() || shard.count == 1) return {{0, size}};
  std::vector<IndexRun> runs;
  int start = 0;
  for (const HeadGroup& group : groups) {
    runs.push_back({start + shard.FirstOf(group.num_heads) * group.head_size,
                    shard.SizeOf(group.num_heads) * group.head_size});
    start += group.size();
  }
  return runs;
}

}  // namespace kvrelay
