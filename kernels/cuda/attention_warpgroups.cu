// Attention for prompts on Hopper, whose tensor cores read the KV straight from shared memory and
// work asynchronously. While they add up one tile's values, the warps weigh the next tile's scores.
#include "kernels/cuda/kv_tiles.h"
#include "kernels/cuda/online_softmax.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = kWarpgroupsQueries / kWarpQueries * kWarpSize;
constexpr int kSlots = 128;  // In a tile.

static_assert(kPanelDims == kWarpgroupColumns);

template <typename T, int kDim>
__device__ void StartScores(const uint32_t (&queries)[kDim / 16][4], KvSheet<T, kDim, kSlots>& keys,
                            float (&scores)[kSlots / 8][4]) {
  BeginWarpgroupProducts(scores);
  KVRELAY_UNROLL
  for (int d = 0; d < kDim; d += 16) {
    KVRELAY_UNROLL
    for (int slot = 0; slot < kSlots; slot += kWarpgroupColumns) {
      StartWarpgroupProduct<T, /*kRowsAreColumns=*/true>(
          queries[d / 16], SwizzledOperand(&keys).After(sizeof(T) * keys.Index(slot, d)),
          /*adds=*/d > 0, scores + slot / 8);
    }
  }
  CommitWarpgroupProducts();
}

template <typename T, int kDim>
__device__ void StartSums(const uint32_t (&weights)[kSlots / 16][4],
                          KvSheet<T, kDim, kSlots>& values, float (&sums)[kDim / 8][4]) {
  BeginWarpgroupProducts(sums);
  KVRELAY_UNROLL
  for (int slot = 0; slot < kSlots; slot += 16) {
    KVRELAY_UNROLL
    for (int d = 0; d < kDim; d += kPanelDims) {
      StartWarpgroupProduct<T, /*kRowsAreColumns=*/false>(
          weights[slot / 16], SwizzledOperand(&values).After(sizeof(T) * values.Index(slot, d)),
          /*adds=*/true, sums + d / 8);
    }
  }
  CommitWarpgroupProducts();
}

template <typename Stored, int kDim>
__device__ void Attend(const SegmentWork& work) {
  using T = OperandOf<Stored>;
  const AttentionView& view = work.view;
  const BlockShare share(work, kWarpgroupsQueries);
  if (share.num_queries <= 0) return;
  const auto tile_of = [](int first) -> auto& { return SharedTile<T, kDim, kSlots>(first); };
  KvTileReader<Stored, kDim, kSlots, kThreads> reader(view, share);
  for (int i = 0; i < kNumTiles - 1; ++i) {
    reader.Fetch(view, share, share.first_slot + i * kSlots);
  }
  static_assert(kDim % kPanelDims == 0);
  OnlineSoftmax<T, kDim> softmax(view, share);
  if (share.first_slot >= share.end_slot) return softmax.Write(view, share);

  float scores[kSlots / 8][4] = {};
  uint32_t weights[kSlots / 16][4];
  AwaitCopies<1>();
  PublishToWarpgroups();
  StartScores(softmax.queries, tile_of(share.first_slot).keys, scores);
  AwaitWarpgroupProducts<0>(scores);
  softmax.Weigh(view, share, share.first_slot, scores);

  int first = share.first_slot + kSlots;  // The tile before it has been weighed.
  for (;; first += kSlots) {
    // This wait would belong at the end of the loop, but there the compiler moves it above Weigh().
    AwaitWarpgroupProducts<0>(softmax.sums);
    softmax.Rescale();
    softmax.Round(scores, weights);
    if (first >= share.end_slot) break;
    AwaitCopies<0>();
    PublishToWarpgroups();
    StartScores(softmax.queries, tile_of(first).keys, scores);
    StartSums(weights, tile_of(first - kSlots).values, softmax.sums);
    reader.Fetch(view, share, first + kSlots);
    AwaitWarpgroupProducts<1>(scores);
    softmax.Weigh(view, share, first, scores);
  }
  StartSums(weights, tile_of(first - kSlots).values, softmax.sums);
  AwaitWarpgroupProducts<0>(softmax.sums);
  softmax.Write(view, share);
}

template <typename Stored, int kDim>
__global__ void __launch_bounds__(kThreads, 1) AttendInWarpgroups(SegmentWork work) {
  if constexpr (kCompiledFeatures.has_warpgroups) Attend<Stored, kDim>(work);
}

template <typename Launcher>
bool WithShape(int head_dim, DType dtype, Launcher launch) {
  return WithTensorShape<64, 128>(head_dim, dtype, launch);
}

}  // namespace

bool FitsWarpgroups(int head_dim, DType dtype) {
  return WithShape(head_dim, dtype, [](auto /*shape*/) {});
}

void LaunchWarpgroupsAttention(const SegmentWork& work, const Stream& stream) {
  const Heads& heads = work.view.kv.heads;
  WithShape(heads.head_dim, heads.dtype, [&]<typename Stored, int kDim>(TensorShape<Stored, kDim>) {
    constexpr int kSharedBytes = kNumTiles * sizeof(KvTile<OperandOf<Stored>, kDim, kSlots>);
    Launch(AttendInWarpgroups<Stored, kDim>,
           {SegmentGrid(work, kWarpgroupsQueries), kThreads, kSharedBytes}, stream, work);
  });
}

}  // namespace kvrelay::cuda
