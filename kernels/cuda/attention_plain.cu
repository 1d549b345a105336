// Attention in f32, for caches that the tensor cores cannot serve.
#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileSlots = kWarpSize;  // a lane scores a slot
constexpr int kWarpQueries = kPlainQueries / kWarps;
constexpr int kMaxNarrowDim = 256;  // Heads up to this size get by with fewer registers.

// The online softmax of one query, in one warp.
template <int kLaneDims>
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

// Fills `slots`, [kTileSlots][head_dim + 1], from the slot `first` on. The odd stride keeps the
// lanes' slots in different banks.
__device__ void FetchTile(const AttentionView& view, const BlockShare& share, int first,
                          bool is_value, float* slots) {
  const KvLayer& kv = view.kv;
  const DevicePages pages{view.pages, view.rows[share.first_row].first_page};
  const int dim = kv.heads.head_dim, num_pieces = static_cast<int>(DivideUp(dim, kEight));
  for (int i = Thread(); i < kTileSlots * num_pieces; i += kThreads) {
    const int slot = i / num_pieces, d = i % num_pieces * kEight;
    Eight eight = {};
    if (first + slot < share.end_slot) {
      eight = LoadFromHead(kv.heads, kv.HeadIndex(pages, first + slot, is_value, share.kv_head), d);
    }
    StoreEight(eight, slots + slot * (dim + 1) + d, dim - d);
  }
  SyncBlock();
}

template <int kMaxDim>
__global__ void __launch_bounds__(kThreads, 2) AttendPlainly(SegmentWork work) {
  constexpr int kLaneDims = kMaxDim / kWarpSize;
  const AttentionView& view = work.view;
  const BlockShare share(work, kPlainQueries);
  const int dim = view.kv.heads.head_dim;
  if (share.num_queries <= 0) return;

  float* const slots = SharedMemory<float>();             // [kTileSlots][dim + 1]
  float* const queries = slots + kTileSlots * (dim + 1);  // [kPlainQueries][dim]
  float* const weights = queries + kPlainQueries * dim;   // [kPlainQueries][kTileSlots]
  for (int i = Thread(); i < share.num_queries * dim; i += kThreads) {
    const int row = share.RowOf(view, i / dim), head = share.HeadOf(view, i / dim);
    queries[i] = LoadOne(view.queries, row, head * dim + i % dim) * ScoreScale(view);
  }

  Running<kLaneDims> running[kWarpQueries];
  uint32_t visible[kWarpQueries] = {};
  for (int first = share.first_slot; first < share.end_slot; first += kTileSlots) {
    FetchTile(view, share, first, /*is_value=*/false, slots);
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries; ++i) {
      const int q = Warp() + i * kWarps;
      if (q >= share.num_queries) continue;
      float score = 0;
      for (int d = 0; d < dim; ++d) score += queries[q * dim + d] * slots[Lane() * (dim + 1) + d];
      if (view.score_cap > 0)
        score = SoftCapped(score, view.score_cap * std::numbers::log2e_v<float>);
      visible[i] = share.VisibleBits(view, view.rows[share.RowOf(view, q)].mask, first);
      weights[q * kTileSlots + Lane()] =
          running[i].Add((visible[i] >> Lane() & 1) != 0 ? score : -INFINITY);
    }
    SyncBlock();
    FetchTile(view, share, first, /*is_value=*/true, slots);
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries * kLaneDims; ++i) {
      const int q = Warp() + i / kLaneDims * kWarps, d = Lane() + i % kLaneDims * kWarpSize;
      for (int slot = 0; d < dim && slot < kTileSlots; ++slot) {
        if ((visible[i / kLaneDims] >> slot & 1) == 0) continue;
        running[i / kLaneDims].sums[i % kLaneDims] +=
            weights[q * kTileSlots + slot] * slots[slot * (dim + 1) + d];
      }
    }
    SyncBlock();
  }

  KVRELAY_UNROLL
  for (int i = 0; i < kWarpQueries; ++i) {
    const int q = Warp() + i * kWarps;
    if (q >= share.num_queries) continue;
    const BlockShare::Target target = share.Finish(
        view, q, running[i].largest, WarpSum(running[i].total), /*writes_totals=*/Lane() == 0);
    WithElements(target.head.elements, target.head.dtype, [&](auto* values) {
      KVRELAY_UNROLL
      for (int k = 0; k < kLaneDims; ++k) {
        const int d = Lane() + k * kWarpSize;
        if (d < dim) StoreOne(running[i].sums[k] * target.factor, values + d);
      }
    });
  }
}

}  // namespace

void LaunchPlainAttention(const SegmentWork& work, const Stream& stream) {
  const int dim = work.view.kv.heads.head_dim;
  const int shared_floats = kTileSlots * (dim + 1) + kPlainQueries * (dim + kTileSlots);
  Launch(
      dim <= kMaxNarrowDim ? AttendPlainly<kMaxNarrowDim> : AttendPlainly<kMaxHeadDim>,
      {SegmentGrid(work, kPlainQueries), kThreads, shared_floats * static_cast<int>(sizeof(float))},
      stream, work);
}

}  // namespace kvrelay::cuda
