// Attention for single rows. A block takes a segment of one sequence and reads its KV head once for
// up to 16 query heads, with a quarter of each tile to a warp. A second kernel merges the
// segments.
#include "kernels/cuda/warp_attention.h"

namespace kvrelay::cuda {
namespace {

template <typename T, int kDim>
union Shared {
  SharedTiles<T, kDim, kWarpQueries, kSegmentStep> tiles;
  float partials[kWarpQueries][kAttentionWarps][PartialFloats(kDim)];
};

// Merges `count` consecutive partial results of one query.
class Merger {
 public:
  __device__ Merger(const float* partials, int count, int dim)
      : partials_(partials), count_(count), dim_(dim) {
    for (int i = 0; i < count; ++i) largest_ = fmaxf(largest_, At(i, dim));
  }

  // Any element of the merged partial result.
  __device__ float operator[](int index) const {
    if (index == dim_) return largest_;
    float sum = 0;
    for (int i = 0; i < count_; ++i) sum += exp2f(At(i, dim_) - BaseOf(largest_)) * At(i, index);
    return sum;
  }

 private:
  __device__ float At(int partial, int index) const {
    return partials_[partial * PartialFloats(dim_) + index];
  }

  const float* partials_;
  int count_;
  int dim_;
  float largest_ = -INFINITY;
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, kDim > 128 ? 2 : 4)
    AttendSegment(SplitWork work) {
  const int split = static_cast<int>(blockIdx.z);
  const Segment segment = work.SegmentOf(split);
  if (segment.first >= segment.end) return;
  const SplitWork::Queries queries = work.OwnQueries(kWarpQueries);
  const float* const first_query = work.view.queries.row(work.row()) + queries.first_head * kDim;

  auto& shared = *SharedMemory<Shared<T, kDim>>();
  shared.tiles.FetchQueries(queries.count, [&](int query) { return first_query + query * kDim; });
  WarpAttention<T, kDim, kSegmentStep / kAttentionWarps> warp;
  warp.own_slots[0] = warp.own_slots[1] = work.num_seen() - 1;
  warp.Sweep(work.view, segment, shared.tiles);

  SyncBlock();
  KVRELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (warp.Query(half) >= queries.count) continue;
    float* const partial = shared.partials[warp.Query(half)][Warp()];
    warp.Write(half, 1, partial);
    if (warp.Column() > 0) continue;
    partial[kDim] = warp.largest[half];
    partial[kDim + 1] = warp.totals[half];
  }
  SyncBlock();
  for (int query = Warp(); query < queries.count; query += kAttentionWarps) {
    const Merger merged(shared.partials[query][0], kAttentionWarps, kDim);
    float* const out = work.Partial(queries.first_head + query, split);
    for (int i = Lane(); i < PartialFloats(kDim); i += kWarpSize) out[i] = merged[i];
  }
}

// A block for each head of each row.
__global__ void MergeSegments(SplitWork work) {
  const int dim = work.view.kv.heads.head_dim, head = static_cast<int>(blockIdx.y);
  const Segment first = work.SegmentOf(0);
  const int num_seen = work.num_seen() - first.first;
  const Merger merged(work.Partial(head, 0),
                      static_cast<int>(DivideUp(num_seen, first.end - first.first)), dim);
  const float total = merged[dim + 1];
  for (int d = Thread(); d < dim; d += kAttentionThreads) {
    work.view.out.row(work.row())[head * dim + d] = merged[d] / total;
  }
}

}  // namespace

void LaunchSplitAttention(const AttentionView& view, const SingleRows& singles,
                          const Stream& stream) {
  const SplitWork work{view, singles};
  const auto launch = [&]<typename T, int kDim>(TensorShape<T, kDim>) {
    Launch(AttendSegment<T, kDim>,
           {work.Grid(kWarpQueries), kAttentionThreads, sizeof(Shared<T, kDim>)}, stream, work);
  };
  if (!WithTensorShape(view.kv.heads.head_dim, view.kv.heads.dtype, launch))
    LaunchPlainSegments(work, stream);
  Launch(MergeSegments, {dim3(singles.num_rows, view.num_heads), kAttentionThreads}, stream, work);
}

}  // namespace kvrelay::cuda
