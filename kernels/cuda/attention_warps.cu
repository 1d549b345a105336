// Attention on the tensor cores, with 16 queries to a warp. In decode most warps have no queries,
// and only help to fetch the KV.
#include "kernels/cuda/kv_tiles.h"
#include "kernels/cuda/online_softmax.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = kWarpsQueries / kWarpQueries * kWarpSize;
constexpr int kSlots = 32;  // In a tile.

// Large heads need more registers, and so does widening int8 or fp8.
template <typename Stored, int kDim>
constexpr int kBlocksPerProcessor = kDim > (sizeof(Stored) == 1 ? 96 : 128) ? 2 : 3;

template <typename T, int kDim>
__device__ void Score(const uint32_t (&queries)[kDim / 16][4], KvSheet<T, kDim, kSlots>& keys,
                      float (&scores)[kSlots / 8][4]) {
  KVRELAY_UNROLL
  for (int d = 0; d < kDim; d += 16) {
    const T* const own = keys.At(Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2 * 8, d % kPanelDims);
    KVRELAY_UNROLL
    for (int slot = 0; slot < kSlots; slot += 16) {
      uint32_t right[4];
      LoadMatrices<false>(own + keys.Index(slot, d - d % kPanelDims), right);
      MultiplyAdd<T>(queries[d / 16], {right[0], right[1]}, scores[slot / 8]);
      MultiplyAdd<T>(queries[d / 16], {right[2], right[3]}, scores[slot / 8 + 1]);
    }
  }
}

template <typename T, int kDim>
__device__ void AddValues(const uint32_t (&weights)[kSlots / 16][4],
                          KvSheet<T, kDim, kSlots>& values, float (&sums)[kDim / 8][4]) {
  KVRELAY_UNROLL
  for (int slot = 0; slot < kSlots; slot += 16) {
    KVRELAY_UNROLL
    for (int d = 0; d < kDim; d += 16) {
      const T* const own = values.At(Lane() % 16, Lane() / 16 * 8, d % kPanelDims);
      uint32_t right[4];
      LoadMatrices<true>(own + values.Index(slot, d - d % kPanelDims), right);
      MultiplyAdd<T>(weights[slot / 16], {right[0], right[1]}, sums[d / 8]);
      MultiplyAdd<T>(weights[slot / 16], {right[2], right[3]}, sums[d / 8 + 1]);
    }
  }
}

template <typename Stored, int kDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<Stored, kDim>)
    AttendInWarps(SegmentWork work) {
  using T = OperandOf<Stored>;
  const AttentionView& view = work.view;
  const BlockShare share(work, kWarpsQueries);
  LetNextKernelStart();
  if (share.num_queries <= 0) return AwaitEarlierKernels();
  KvTileReader<Stored, kDim, kSlots, kThreads> reader(view, share);
  AwaitEarlierKernels();

  const auto tile_of = [](int first) -> auto& { return SharedTile<T, kDim, kSlots>(first); };
  for (int i = 0; i < kNumTiles - 1; ++i) {
    reader.Fetch(view, share, share.first_slot + i * kSlots);
  }
  OnlineSoftmax<T, kDim> softmax(view, share);
  // Those of the warps that have queries. The loop takes fewer instructions to compare threads.
  const int num_scoring_threads = (share.num_queries + kWarpQueries - 1) / kWarpQueries * kWarpSize;
  for (int first = share.first_slot; first < share.end_slot; first += kSlots) {
    AwaitCopies<kNumTiles - 2>();
    SyncBlock();
    reader.Fetch(view, share, first + 2 * kSlots);
    if (Thread() >= num_scoring_threads) continue;
    float scores[kSlots / 8][4] = {};
    Score(softmax.queries, tile_of(first).keys, scores);
    softmax.Weigh(view, share, first, scores);
    softmax.Rescale();
    uint32_t weights[kSlots / 16][4];
    softmax.Round(scores, weights);
    AddValues(weights, tile_of(first).values, softmax.sums);
  }
  // The share is read again, because the loop has no register to spare for all of it.
  softmax.Write(view, BlockShare(work, kWarpsQueries));
}

template <typename Launcher>
bool WithShape(int head_dim, DType dtype, Launcher launch) {
  return WithTensorShape<64, 80, 96, 128, 256>(head_dim, dtype, launch);
}

}  // namespace

bool FitsWarps(int head_dim, DType dtype) {
  return WithShape(head_dim, dtype, [](auto /*shape*/) {});
}

void LaunchWarpsAttention(const SegmentWork& work, const Stream& stream) {
  const Heads& heads = work.view.kv.heads;
  WithShape(heads.head_dim, heads.dtype, [&]<typename Stored, int kDim>(TensorShape<Stored, kDim>) {
    constexpr int kSharedBytes = kNumTiles * sizeof(KvTile<OperandOf<Stored>, kDim, kSlots>);
    static_assert(kSharedBytes <= kMaxSharedBytes);
    LaunchEarly(AttendInWarps<Stored, kDim>,
                {SegmentGrid(work, kWarpsQueries), kThreads, kSharedBytes}, stream, work);
  });
}

}  // namespace kvrelay::cuda
