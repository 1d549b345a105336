// Attention over one segment, for caches that the tensor cores cannot serve. A block reads its KV
// head once for up to eight query heads.
#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {
namespace {

constexpr int kTileSlots = kWarpSize;  // a lane scores a slot
constexpr int kWarpQueries = 2;
constexpr int kBlockQueries = kAttentionWarps * kWarpQueries;
constexpr int kLaneDims = kMaxHeadDim / kWarpSize;

// The online softmax of one query, in one warp.
struct Running {
  float largest = -INFINITY;
  float total = 0;  // of this lane's slots
  float sums[kLaneDims] = {};

  // Returns the weight of this lane's slot.
  __device__ float Add(float score) {
    const float next = fmaxf(largest, WarpMax(score));
    const float rescale = exp2f(largest - BaseOf(next)), weight = exp2f(score - BaseOf(next));
    largest = next;
    total = total * rescale + weight;
    KVRELAY_UNROLL
    for (float& sum : sums) sum *= rescale;
    return weight;
  }
};

// Fills `slots`, [kTileSlots][head_dim + 1], from the start of `segment`. The odd stride keeps the
// lanes' slots in different banks.
__device__ void FetchTile(const AttentionView& view, const Segment& segment, bool is_value,
                          float* slots) {
  const KvLayer& kv = view.kv;
  const int dim = kv.heads.head_dim, num_pieces = static_cast<int>(DivideUp(dim, kEight));
  for (int i = Thread(); i < kTileSlots * num_pieces; i += kAttentionThreads) {
    const int slot = i / num_pieces, d = i % num_pieces * kEight;
    Eight eight = {};
    if (segment.first + slot < segment.end) {
      eight = LoadFromHead(kv.heads, segment.HeadIndex(view, slot, is_value), d);
    }
    StoreEight(eight, slots + slot * (dim + 1) + d, dim - d);
  }
  SyncBlock();
}

__global__ void __launch_bounds__(kAttentionThreads, 2) AttendPlainly(SplitWork work) {
  const AttentionView& view = work.view;
  const int dim = view.kv.heads.head_dim, split = static_cast<int>(blockIdx.z);
  const auto [first_head, num_queries] = work.OwnQueries(kBlockQueries);
  Segment segment = work.SegmentOf(split);
  if (segment.first >= segment.end) return;

  float* const slots = SharedMemory<float>();             // [kTileSlots][dim + 1]
  float* const queries = slots + kTileSlots * (dim + 1);  // [kBlockQueries][dim]
  float* const weights = queries + kBlockQueries * dim;   // [kBlockQueries][kTileSlots]
  for (int i = Thread(); i < num_queries * dim; i += kAttentionThreads) {
    queries[i] = view.queries.row(work.row())[first_head * dim + i] * ScoreScale(view);
  }

  Running running[kWarpQueries];
  for (; segment.first < segment.end; segment.first += kTileSlots) {
    FetchTile(view, segment, /*is_value=*/false, slots);
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries; ++i) {
      const int q = Warp() + i * kAttentionWarps;
      if (q >= num_queries) continue;
      float score = 0;
      for (int d = 0; d < dim; ++d) score += queries[q * dim + d] * slots[Lane() * (dim + 1) + d];
      if (view.score_cap > 0)
        score = SoftCapped(score, view.score_cap * std::numbers::log2e_v<float>);
      weights[q * kTileSlots + Lane()] =
          running[i].Add(segment.first + Lane() < segment.end ? score : -INFINITY);
    }
    SyncBlock();
    FetchTile(view, segment, /*is_value=*/true, slots);
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries * kLaneDims; ++i) {
      const int q = Warp() + i / kLaneDims * kAttentionWarps,
                d = Lane() + i % kLaneDims * kWarpSize;
      for (int slot = 0; q < num_queries && d < dim && slot < kTileSlots; ++slot) {
        running[i / kLaneDims].sums[i % kLaneDims] +=
            weights[q * kTileSlots + slot] * slots[slot * (dim + 1) + d];
      }
    }
    SyncBlock();
  }

  KVRELAY_UNROLL
  for (int i = 0; i < kWarpQueries; ++i) {
    const int q = Warp() + i * kAttentionWarps;
    if (q >= num_queries) continue;
    float* const partial = work.Partial(first_head + q, split);
    const float total = WarpSum(running[i].total);
    KVRELAY_UNROLL
    for (int k = 0; k < kLaneDims; ++k) {
      if (Lane() + k * kWarpSize < dim) partial[Lane() + k * kWarpSize] = running[i].sums[k];
    }
    if (Lane() > 0) continue;
    partial[dim] = running[i].largest;
    partial[dim + 1] = total;
  }
}

}  // namespace

void LaunchPlainSegments(const SplitWork& work, const Stream& stream) {
  const int dim = work.view.kv.heads.head_dim;
  const int shared_floats = kTileSlots * (dim + 1) + kBlockQueries * (dim + kTileSlots);
  Launch(AttendPlainly,
         {work.Grid(kBlockQueries), kAttentionThreads,
          shared_floats * static_cast<int>(sizeof(float))},
         stream, work);
}

}  // namespace kvrelay::cuda
