// The kernels of attention, as functions that queue them. All pointers are to device memory.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

// Consecutive rows, and a part of the KV that they attend to. A thread block takes one segment for
// one KV head.
struct Segment {
  int32_t first_row = 0;
  int32_t num_rows = 0;  // 0 in the entries that pad a list to a fixed length.
  // The slots from the later of first_slot and the start of the layer's window, up to end_slot, are
  // cut into num_splits equal parts. This segment is part number `split`.
  int32_t first_slot = 0;
  int32_t end_slot = 0;
  int32_t min_seen = 0;  // The least TreeMask::size() of the rows, which places the window.
  int32_t num_splits = 1;
  int32_t split = 0;
  int32_t first_partial = 0;  // The index of split 0 among each row's partial results.
};

// Divides a non-negative number by a multiplication, because a GPU has no integer division.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor = 1)
      : shift_(31 + std::bit_width(divisor - 1)),
        factor_(static_cast<uint32_t>((uint64_t{1} << shift_) / divisor + 1)) {}

  constexpr int Divide(int number) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(number) >> shift_);
  }

 private:
  uint32_t shift_;
  uint32_t factor_;
};

// A partial result is [head_dim] weighted values, the largest score and the total weight.
constexpr int PartialFloats(int head_dim) { return head_dim + 2; }

struct AttentionView {
  KvLayer kv;
  Divisor page_size;
  const PageId* pages = nullptr;  // null if they are consecutive
  const RowPlace* rows = nullptr;
  int num_heads = 0;   // of queries
  int group_size = 0;  // The query heads of each KV head.
  float score_scale = 0;
  float score_cap = 0;
  int window = 0;
  const float* sinks = nullptr;  // [num_heads], or null
  // Each of these two may be of any float type.
  Rows queries;
  Rows out;
  float* partials = nullptr;  // [RowPlace::first_partial + i][head][PartialFloats(head_dim)]
};

// `view.queries` are whole rows of queries, keys and values. If `view.kv` has no heads, they are
// queries alone, and nothing is stored.
void LaunchRotateAndStore(const AttentionView& view, const float* cos_sin, int num_frequencies,
                          const Stream& stream);

// Each of the three kernels below writes a row's result to `view.out` if the row has one segment,
// and otherwise to `view.partials`. A block takes up to this many queries:
inline constexpr int kPlainQueries = 8;
inline constexpr int kWarpsQueries = 64;
inline constexpr int kWarpgroupsQueries = 128;

struct SegmentWork {
  AttentionView view;
  const Segment* segments = nullptr;
  int num_segments = 0;
};

// In f32, for a cache of any type and head size.
void LaunchPlainAttention(const SegmentWork& work, const Stream& stream);

// On the tensor cores of any GPU.
bool FitsWarps(int head_dim, DType dtype);
void LaunchWarpsAttention(const SegmentWork& work, const Stream& stream);

// For prompts, on a GPU with KernelFeatures::has_warpgroups.
bool FitsWarpgroups(int head_dim, DType dtype);
void LaunchWarpgroupsAttention(const SegmentWork& work, const Stream& stream);

// Merges the partial results of those of the first `num_rows` that have any.
void LaunchMerge(const AttentionView& view, int num_rows, const Stream& stream);

}  // namespace kvrelay::cuda
