// Attention for prompts, on the tensor cores, with an online softmax. A block takes 64 queries of
// one KV head, 16 to a warp, through tiles of 32 slots. MultiplyAdd() says which elements a lane
// holds.
#include "kernels/cuda/kv_tile.h"

namespace kvrelay::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kPadding = 8;  // keeps the rows that a fragment spans in different banks
constexpr int kScoreFragments = kTileSlots / 8;

static_assert(kAttentionThreads / kWarpSize * kWarpQueries == kTileQueries);

struct TileWork {
  AttentionView view;
  const QueryTile* tiles;
};

template <typename T, int kDim>
struct SharedTiles {
  T queries[kTileQueries][kDim + kPadding];
  T keys[kTileSlots][kDim + kPadding];
  T values[kDim][kTileSlots + kPadding];
};

template <typename T>
__device__ uint32_t PairAt(const T* first) {
  uint32_t pair;
  memcpy(&pair, __builtin_assume_aligned(first, sizeof pair), sizeof pair);
  return pair;
}

template <typename T>
__device__ uint32_t PairOf(float first, float second) {
  alignas(uint32_t) const T pair[2] = {Narrow<T>(first), Narrow<T>(second)};
  return PairAt(pair);
}

// What a lane holds of two queries, 8 apart, of its warp's 16.
template <typename T, int kDim>
struct LaneState {
  int group = Lane() / 4;
  int col = Lane() % 4 * 2;
  int slots[2];  // of the queries' own tokens; -1 if there is no such query
  float largest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // of this lane's slots
  float sums[kDim / 8][4] = {};

  __device__ int Query(int half) const { return Warp() * kWarpQueries + group + half * 8; }

  __device__ void Score(const SharedTiles<T, kDim>& shared,
                        float (&scores)[kScoreFragments][4]) const {
    for (int d = col; d < kDim; d += 16) {
      const T* upper = &shared.queries[Query(0)][d];
      const T* lower = &shared.queries[Query(1)][d];
      const uint32_t a[4] = {PairAt(upper), PairAt(lower), PairAt(upper + 8), PairAt(lower + 8)};
      KVRELAY_UNROLL
      for (int f = 0; f < kScoreFragments; ++f) {
        const T* key = &shared.keys[f * 8 + group][d];
        MultiplyAdd<T>(a, {PairAt(key), PairAt(key + 8)}, scores[f]);
      }
    }
  }

  // Turns one query's scores of the slots from `first` on into weights.
  template <int kHalf>
  __device__ void Weigh(const AttentionView& view, int first, float (&scores)[kScoreFragments][4]) {
    float next = largest[kHalf];
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kScoreFragments; ++i) {
      const int slot = first + i / 2 * 8 + col + i % 2;
      float& score = scores[i / 2][2 * kHalf + i % 2];
      const bool is_seen = slot <= slots[kHalf] && slot >= view.FirstSeenBy(slots[kHalf]);
      score = is_seen ? score * view.score_scale : -INFINITY;
      next = fmaxf(next, score);
    }
    next = WarpMax(next, 1, 2);
    const float base = next == -INFINITY ? 0 : next;  // it has seen nothing yet
    const float fade = expf(largest[kHalf] - base);
    largest[kHalf] = next;
    totals[kHalf] *= fade;
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kScoreFragments; ++i) {
      float& score = scores[i / 2][2 * kHalf + i % 2];
      totals[kHalf] += score = expf(score - base);
    }
    KVRELAY_UNROLL
    for (int i = 0; i < kDim / 4; ++i) sums[i / 2][2 * kHalf + i % 2] *= fade;
  }

  // Two fragments of weights are laid out as one left operand is.
  __device__ void AddValues(const SharedTiles<T, kDim>& shared,
                            const float (&weights)[kScoreFragments][4]) {
    KVRELAY_UNROLL
    for (int f = 0; f < kScoreFragments; f += 2) {
      const uint32_t a[4] = {PairOf<T>(weights[f][0], weights[f][1]),
                             PairOf<T>(weights[f][2], weights[f][3]),
                             PairOf<T>(weights[f + 1][0], weights[f + 1][1]),
                             PairOf<T>(weights[f + 1][2], weights[f + 1][3])};
      KVRELAY_UNROLL
      for (int n = 0; n < kDim / 8; ++n) {
        const T* value = &shared.values[n * 8 + group][f * 8 + col];
        MultiplyAdd<T>(a, {PairAt(value), PairAt(value + 8)}, sums[n]);
      }
    }
  }
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kAttentionThreads) AttendTile(TileWork work) {
  const AttentionView& view = work.view;
  const QueryTile own = work.tiles[blockIdx.x];
  const int kv_head = static_cast<int>(blockIdx.y), group_size = view.group_size();
  const auto row_of = [&](int query) {
    return own.first_row + (own.first_query + query) / group_size;
  };
  const auto col_of = [&](int query) {
    return (kv_head * group_size + (own.first_query + query) % group_size) * kDim;
  };

  auto& shared = *SharedMemory<SharedTiles<T, kDim>>();
  for (int i = Thread(); i < kTileQueries * kDim; i += kAttentionThreads) {
    const int query = i / kDim, d = i % kDim;
    shared.queries[query][d] = Narrow<T>(
        query < own.num_queries ? RowOf(view.queries, row_of(query))[col_of(query) + d] : 0);
  }
  LaneState<T, kDim> lane;
  KVRELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    lane.slots[half] =
        lane.Query(half) < own.num_queries ? view.rows[row_of(lane.Query(half))].slot : -1;
  }

  const RowPlace first = view.rows[row_of(0)];
  KvTile tile{view.pages + first.first_page, kv_head, view.FirstSeenBy(first.slot),
              view.rows[row_of(own.num_queries - 1)].slot + 1};
  for (; tile.first < tile.end; tile.first += kTileSlots) {
    VisitTile(view.kv, tile, /*is_value=*/false,
              [&](int slot, int d, float key) { shared.keys[slot][d] = Narrow<T>(key); });
    VisitTile(view.kv, tile, /*is_value=*/true,
              [&](int slot, int d, float value) { shared.values[d][slot] = Narrow<T>(value); });
    SyncBlock();
    float scores[kScoreFragments][4] = {};
    lane.Score(shared, scores);
    lane.template Weigh<0>(view, tile.first, scores);
    lane.template Weigh<1>(view, tile.first, scores);
    lane.AddValues(shared, scores);
    SyncBlock();
  }

  KVRELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float total = WarpSum(lane.totals[half], 1, 2);
    const int query = lane.Query(half);
    if (query >= own.num_queries) continue;
    float* const out = RowOf(view.out, row_of(query)) + col_of(query) + lane.col;
    KVRELAY_UNROLL
    for (int i = 0; i < kDim / 4; ++i)
      out[i / 2 * 8 + i % 2] = lane.sums[i / 2][2 * half + i % 2] / total;
  }
}

template <typename T, int... kDims>
void LaunchAs(const TileWork& work, int num_tiles, const Stream& stream) {
  const dim3 grid(num_tiles, work.view.kv.num_heads);
  ((work.view.kv.heads.head_dim == kDims
        ? Launch(AttendTile<T, kDims>, {grid, kAttentionThreads, sizeof(SharedTiles<T, kDims>)},
                 stream, work)
        : void()),
   ...);
}

}  // namespace

bool HasTiledAttention(int head_dim, DType dtype) {
  // Whoever asks for an f32 cache does not want it rounded.
  return dtype != DType::kF32 &&
         (head_dim == 64 || head_dim == 80 || head_dim == 96 || head_dim == 128 || head_dim == 256);
}

void LaunchTiledAttention(const AttentionView& view, const QueryTile* tiles, int num_tiles,
                          const Stream& stream) {
  if (view.kv.heads.dtype == DType::kBF16) {
    return LaunchAs<__nv_bfloat16, 64, 80, 96, 128, 256>({view, tiles}, num_tiles, stream);
  }
  LaunchAs<__half, 64, 80, 96, 128, 256>({view, tiles}, num_tiles, stream);
}

}  // namespace kvrelay::cuda
