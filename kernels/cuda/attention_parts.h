// What the attention kernels share. Scores are multiplied by log2(e), because exp2 is the fastest
// exponential on a GPU.
#pragma once

#include <numbers>

#include "kernels/cuda/heads.h"

namespace kvrelay::cuda {

inline constexpr int kAttentionThreads = 128;
inline constexpr int kAttentionWarps = kAttentionThreads / kWarpSize;
inline constexpr int kSegmentStep = 64;  // slots

__device__ inline float ScoreScale(const AttentionView& view) {
  return view.score_scale * std::numbers::log2e_v<float>;
}

// The value that the softmax subtracts from each score, given the largest score so far.
__device__ inline float BaseOf(float largest) { return largest == -INFINITY ? 0 : largest; }

// The slots [first, end) of one KV head, as the mask of a row counts them. Those past the end
// may hold NaN, and are never read.
struct Segment {
  int row;  // Its RowPlace is read again for each slot, because large heads leave no register free.
  int head;
  int first;
  int end;

  __device__ int64_t HeadIndex(const AttentionView& view, int offset, bool is_value) const {
    const RowPlace place = view.rows[row];
    return view.kv.HeadIndex({view.pages, place.first_page}, place.mask.SlotAt(first + offset),
                             is_value, head);
  }
};

// The attention of single rows. The grid's axes are the row, the KV head with a group of its
// queries, and the segment. Each block leaves a partial result for each of its queries.
struct SplitWork {
  AttentionView view;
  SingleRows singles;

  // The queries of a block.
  struct Queries {
    int first_head;
    int count;
  };

  dim3 Grid(int block_queries) const {
    return dim3(singles.num_rows, view.kv.num_heads * BlocksFor(view.group_size(), block_queries),
                singles.num_splits);
  }

  __device__ int row() const { return singles.list[blockIdx.x]; }
  __device__ int num_seen() const { return view.rows[row()].mask.size(); }
  __device__ int kv_head() const { return static_cast<int>(blockIdx.y) % view.kv.num_heads; }

  __device__ Queries OwnQueries(int block_queries) const {
    const int first = static_cast<int>(blockIdx.y) / view.kv.num_heads * block_queries;
    return {kv_head() * view.group_size() + first, Min(block_queries, view.group_size() - first)};
  }

  // The later segments of a short sequence are empty.
  __device__ Segment SegmentOf(int split) const {
    const int end = num_seen(), begin = view.FirstSeenBy(end - 1);
    const auto size =
        static_cast<int>(RoundUp(DivideUp(end - begin, singles.num_splits), kSegmentStep));
    return {row(), kv_head(), begin + split * size, Min(end, begin + (split + 1) * size)};
  }

  // [head_dim] weighted values, then the largest score and the total weight.
  __device__ float* Partial(int head, int split) const {
    return singles.partials +
           ((int64_t{blockIdx.x} * view.num_heads + head) * singles.num_splits + split) *
               PartialFloats(view.kv.heads.head_dim);
  }
};

// Computes the partial results in f32, for a cache of any type and head size.
void LaunchPlainSegments(const SplitWork& work, const Stream& stream);

}  // namespace kvrelay::cuda
