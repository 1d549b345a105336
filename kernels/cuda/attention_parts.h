// What the attention kernels share. Scores are multiplied by log2(e), because exp2 is the fastest
// exponential on a GPU.
#pragma once

#include <numbers>

#include "kernels/cuda/attention_launches.h"
#include "kernels/cuda/heads.h"

namespace kvrelay::cuda {

// The slots whose visibility fits in one word. Segments are cut at multiples of it.
inline constexpr int kMaskSlots = 32;

__device__ inline float ScoreScale(const AttentionView& view) {
  return view.score_scale * std::numbers::log2e_v<float>;
}

// The value that the softmax subtracts from each score, given the largest score so far.
__device__ inline float BaseOf(float largest) { return largest == -INFINITY ? 0 : largest; }

__device__ inline float SinkWeight(const AttentionView& view, int head, float base) {
  return view.sinks == nullptr ? 0 : Exp2(view.sinks[head] * std::numbers::log2e_v<float> - base);
}

__device__ inline int FirstVisibleSlot(const AttentionView& view, const TreeMask& mask) {
  if (view.window == 0) return 0;
  int slot = mask.slot, num_wanted = view.window - 1;
  for (uint32_t rest = mask.masked; rest != 0 && num_wanted > 0; rest >>= 1, --slot) {
    num_wanted -= (rest & 1) == 0 ? 1 : 0;
  }
  return Max(0, slot - num_wanted);
}

__device__ inline float* PartialOf(const AttentionView& view, int index, int head) {
  return view.partials +
         (int64_t{index} * view.num_heads + head) * PartialFloats(view.kv.heads.head_dim);
}

// A grid's first axis runs over the segments and their KV heads. The second matters only if one row
// has more queries for a KV head than a block takes.
inline dim3 SegmentGrid(const SegmentWork& work, int block_queries) {
  return dim3(work.num_segments * work.view.kv.num_heads,
              BlocksFor(work.view.group_size, block_queries));
}

// The queries and the slots of this block. Queries are counted row by row.
struct BlockShare {
  int kv_head;
  int first_row;
  int first_query;
  int num_queries;  // Not positive if the block has nothing to do.
  int first_slot;
  int end_slot;  // Later slots may hold NaN, and are never read.
  int partial;

  __device__ BlockShare(const SegmentWork& work, int block_queries) {
    const AttentionView& view = work.view;
    const Segment segment = work.segments[blockIdx.x / view.kv.num_heads];
    kv_head = static_cast<int>(blockIdx.x % view.kv.num_heads);
    first_row = segment.first_row;
    first_query = static_cast<int>(blockIdx.y) * block_queries;
    num_queries = Min(block_queries, segment.num_rows * view.group_size - first_query);
    const int begin = Max(segment.first_slot, view.window > 0 ? segment.min_seen - view.window : 0);
    const int num_words = (Max(0, segment.end_slot - begin) + kMaskSlots - 1) / kMaskSlots;
    const int size = (num_words + segment.num_splits - 1) / segment.num_splits * kMaskSlots;
    first_slot = begin + segment.split * size;
    end_slot = Min(segment.end_slot, first_slot + size);
    partial = segment.first_partial + segment.split;
  }

  __device__ int RowOf(const AttentionView& view, int query) const {
    return first_row + (first_query + query) / view.group_size;
  }
  __device__ int HeadOf(const AttentionView& view, int query) const {
    return kv_head * view.group_size + (first_query + query) % view.group_size;
  }
  __device__ Heads QueryOf(const AttentionView& view, int query) const {
    return HeadAt(view.queries, RowOf(view, query), HeadOf(view, query), view.kv.heads.head_dim);
  }

  // Bit i is set if a row with `mask` attends to the slot `first + i` in this block.
  __device__ uint32_t VisibleBits(const AttentionView& view, const TreeMask& mask,
                                  int first) const {
    const auto below = [&](int slot) {
      return slot - first >= kMaskSlots ? ~0U : (1U << Max(0, slot - first)) - 1;
    };
    uint32_t bits = below(Min(mask.slot + 1, end_slot)) & ~below(FirstVisibleSlot(view, mask));
    int bit = mask.slot - 1 - first;
    for (uint32_t rest = mask.masked; rest != 0; rest >>= 1, --bit) {
      if (bit >= 0 && bit < kMaskSlots) bits &= ~((rest & 1) << bit);
    }
    return bits;
  }

  // Where a query's weighted values go, and what to multiply them by.
  struct Target {
    Heads head;
    float factor;
  };

  // For a partial result, this also writes the two numbers after the values if `writes_totals`.
  __device__ Target Finish(const AttentionView& view, int query, float largest, float total,
                           bool writes_totals) const {
    const int row = RowOf(view, query), head = HeadOf(view, query), dim = view.kv.heads.head_dim;
    const RowPlace& place = view.rows[row];
    if (place.num_partials == 1) {
      return {HeadAt(view.out, row, head, dim),
              1 / (total + SinkWeight(view, head, BaseOf(largest)))};
    }
    float* const values = PartialOf(view, place.first_partial + partial, head);
    if (writes_totals) {
      values[dim] = largest;
      values[dim + 1] = total;
    }
    return {HeadAt(values, dim), 1};
  }
};

}  // namespace kvrelay::cuda
