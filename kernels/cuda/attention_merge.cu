// Merges the partial results of the rows whose KV was cut into several segments.
#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;

// A block for each head of each row.
__global__ void MergeSegments(AttentionView view) {
  const int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y);
  const int dim = view.kv.heads.head_dim;
  const RowPlace place = view.rows[row];
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (place.num_partials == 1) return;

  const auto partial = [&](int i) { return PartialOf(view, place.first_partial + i, head); };
  float largest = -INFINITY;
  for (int i = Lane(); i < place.num_partials; i += kWarpSize) {
    largest = fmaxf(largest, partial(i)[dim]);
  }
  const float base = BaseOf(WarpMax(largest));
  for (int d = Thread(); d < dim; d += kThreads) {
    float sum = 0, total = SinkWeight(view, head, base);
    KVRELAY_UNROLL_BY(8)
    for (int i = 0; i < place.num_partials; ++i) {
      const float factor = Exp2(partial(i)[dim] - base);
      sum += factor * partial(i)[d];
      total += factor * partial(i)[dim + 1];
    }
    StoreOne(sum / total, view.out, row, head * dim + d);
  }
}

}  // namespace

void LaunchMerge(const AttentionView& view, int num_rows, const Stream& stream) {
  LaunchEarly(MergeSegments, {dim3(num_rows, view.num_heads), kThreads}, stream, view);
}

}  // namespace kvrelay::cuda
