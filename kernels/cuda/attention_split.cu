// Attention for single rows. A block takes a stretch of one sequence and reads its KV head once for
// up to eight query heads; a second kernel merges the stretches.
#include "kernels/cuda/kv_tile.h"

namespace kvrelay::cuda {
namespace {

constexpr int kWarps = kAttentionThreads / kWarpSize;
constexpr int kWarpQueries = 2;
constexpr int kBlockQueries = kWarps * kWarpQueries;
constexpr int kLaneDims = kMaxHeadDim / kWarpSize;

static_assert(kTileSlots == kWarpSize, "a lane scores a slot");

struct SplitWork {
  AttentionView view;
  const int32_t* list;
  int num_splits;
  float* partials;

  // [head_dim] weighted values, then the largest score and the total weight.
  __device__ float* Partial(int head, int split) const {
    return partials + ((int64_t{blockIdx.x} * view.num_heads + head) * num_splits + split) *
                          (view.kv.heads.head_dim + 2);
  }
};

// The online softmax of one query, in one warp.
struct Running {
  float largest = -INFINITY;
  float total = 0;  // of this lane's slots
  float sums[kLaneDims] = {};

  // Returns the weight of this lane's slot.
  __device__ float Add(float score, bool is_seen) {
    const float next = fmaxf(largest, WarpMax(is_seen ? score : -INFINITY));
    const float fade = expf(largest - next), weight = is_seen ? expf(score - next) : 0;
    largest = next;
    total = total * fade + weight;
    KVRELAY_UNROLL
    for (float& sum : sums) sum *= fade;
    return weight;
  }
};

int SharedFloats(int head_dim) {
  return kTileSlots * (head_dim + 1) + kBlockQueries * (head_dim + kTileSlots);
}

// Blocks go by row, by KV head and then group of its queries, and by stretch.
__global__ void __launch_bounds__(kAttentionThreads) AttendStretch(SplitWork work) {
  const AttentionView& view = work.view;
  const int dim = view.kv.heads.head_dim, row = work.list[blockIdx.x],
            split = static_cast<int>(blockIdx.z);
  const int kv_head = static_cast<int>(blockIdx.y) % view.kv.num_heads;
  const int first_in_group = static_cast<int>(blockIdx.y) / view.kv.num_heads * kBlockQueries;
  const int first_head = kv_head * view.group_size() + first_in_group;
  const int num_queries = Min(kBlockQueries, view.group_size() - first_in_group);

  const RowPlace place = view.rows[row];
  const int begin = view.FirstSeenBy(place.slot);
  const int stretch =
      static_cast<int>(DivideUp(place.slot + 1 - begin, work.num_splits * kTileSlots)) * kTileSlots;
  KvTile tile{view.pages + place.first_page, kv_head, begin + split * stretch};
  tile.end = Min(place.slot + 1, tile.first + stretch);

  // The odd stride keeps the lanes' slots in different banks.
  float* const slots = SharedMemory<float>();             // [kTileSlots][dim + 1]
  float* const queries = slots + kTileSlots * (dim + 1);  // [kBlockQueries][dim]
  float* const weights = queries + kBlockQueries * dim;   // [kBlockQueries][kTileSlots]
  const auto put = [&](int slot, int d, float value) { slots[slot * (dim + 1) + d] = value; };
  for (int i = Thread(); i < num_queries * dim; i += kAttentionThreads) {
    queries[i] = RowOf(view.queries, row)[first_head * dim + i] * view.score_scale;
  }

  Running running[kWarpQueries];
  for (; tile.first < tile.end; tile.first += kTileSlots) {
    VisitTile(view.kv, tile, /*is_value=*/false, put);
    SyncBlock();
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries; ++i) {
      const int q = Warp() + i * kWarps;
      if (q >= num_queries) continue;
      float score = 0;
      for (int d = 0; d < dim; ++d) score += queries[q * dim + d] * slots[Lane() * (dim + 1) + d];
      weights[q * kTileSlots + Lane()] = running[i].Add(score, tile.first + Lane() < tile.end);
    }
    SyncBlock();
    VisitTile(view.kv, tile, /*is_value=*/true, put);
    SyncBlock();
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpQueries * kLaneDims; ++i) {
      const int q = Warp() + i / kLaneDims * kWarps, d = Lane() + i % kLaneDims * kWarpSize;
      for (int slot = 0; q < num_queries && d < dim && slot < kTileSlots; ++slot) {
        running[i / kLaneDims].sums[i % kLaneDims] +=
            weights[q * kTileSlots + slot] * slots[slot * (dim + 1) + d];
      }
    }
    SyncBlock();
  }

  KVRELAY_UNROLL
  for (int i = 0; i < kWarpQueries; ++i) {
    const int q = Warp() + i * kWarps;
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

// A warp for each head of each row.
__global__ void MergeStretches(SplitWork work) {
  const int dim = work.view.kv.heads.head_dim, head = static_cast<int>(blockIdx.y);
  float largest = -INFINITY;
  for (int split = 0; split < work.num_splits; ++split)
    largest = fmaxf(largest, work.Partial(head, split)[dim]);
  for (int d = Lane(); d < dim; d += kWarpSize) {
    float sum = 0, total = 0;
    for (int split = 0; split < work.num_splits; ++split) {
      const float* partial = work.Partial(head, split);
      const float fade = expf(partial[dim] - largest);
      sum += fade * partial[d];
      total += fade * partial[dim + 1];
    }
    RowOf(work.view.out, work.list[blockIdx.x])[head * dim + d] = sum / total;
  }
}

}  // namespace

int64_t SplitScratchFloats(int num_rows, int num_heads, int head_dim, int num_splits) {
  return int64_t{num_rows} * num_heads * num_splits * (head_dim + 2);
}

void LaunchSplitAttention(const AttentionView& view, const int32_t* list, int num_rows,
                          int num_splits, float* scratch, const Stream& stream) {
  const SplitWork work{view, list, num_splits, scratch};
  const dim3 grid(num_rows, view.kv.num_heads * BlocksFor(view.group_size(), kBlockQueries),
                  num_splits);
  const int shared_bytes = SharedFloats(view.kv.heads.head_dim) * static_cast<int>(sizeof(float));
  Launch(AttendStretch, {grid, kAttentionThreads, shared_bytes}, stream, work);
  Launch(MergeStretches, {dim3(num_rows, view.num_heads), kWarpSize}, stream, work);
}

}  // namespace kvrelay::cuda
