// Attention for prompts. A block takes 64 queries of one KV head, 16 to a warp.
#include "kernels/cuda/warp_attention.h"

namespace kvrelay::cuda {
namespace {

static_assert(kAttentionWarps * kWarpQueries == kTileQueries);

// The sums of the largest heads take so many registers that fewer are left for scores.
template <int kDim>
constexpr int kTileSlots = kDim > 128 ? 32 : 64;

template <typename T, int kDim>
using Shared = SharedTiles<T, kDim, kTileQueries, kTileSlots<kDim>>;

struct TileWork {
  AttentionView view;
  const QueryTile* tiles;
  int num_tiles;
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kAttentionThreads, 2) AttendTile(TileWork work) {
  const AttentionView& view = work.view;
  // A sequence's last tiles see the most, so they start first.
  const int index = static_cast<int>(blockIdx.x), group_size = view.group_size();
  const QueryTile own = work.tiles[work.num_tiles - 1 - index / view.kv.num_heads];
  const int kv_head = index % view.kv.num_heads;
  const auto row_of = [&](int query) {
    return own.first_row + (own.first_query + query) / group_size;
  };
  const auto head_of = [&](const Rows& rows, int query) {
    return rows.row(row_of(query)) +
           (kv_head * group_size + (own.first_query + query) % group_size) * kDim;
  };

  auto& shared = *SharedMemory<Shared<T, kDim>>();
  shared.FetchQueries(own.num_queries, [&](int query) { return head_of(view.queries, query); });
  WarpAttention<T, kDim, kTileSlots<kDim>> warp;
  KVRELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = Warp() * kWarpQueries + warp.Query(half);
    warp.own_slots[half] = query < own.num_queries ? view.rows[row_of(query)].mask.slot : -1;
  }
  const RowPlace first = view.rows[row_of(0)], last = view.rows[row_of(own.num_queries - 1)];
  warp.Sweep(view, {row_of(0), kv_head, view.FirstSeenBy(first.mask.slot), last.mask.slot + 1},
             shared);

  KVRELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (warp.own_slots[half] < 0) continue;
    warp.Write(half, 1 / warp.totals[half],
               head_of(view.out, Warp() * kWarpQueries + warp.Query(half)));
  }
}

}  // namespace

bool FitsTensorCores(int head_dim, DType dtype) {
  return WithTensorShape(head_dim, dtype, [](auto /*shape*/) {});
}

void LaunchTiledAttention(const AttentionView& view, const QueryTile* tiles, int num_tiles,
                          const Stream& stream) {
  WithTensorShape(
      view.kv.heads.head_dim, view.kv.heads.dtype, [&]<typename T, int kDim>(TensorShape<T, kDim>) {
        Launch(AttendTile<T, kDim>,
               {dim3(num_tiles * view.kv.num_heads), kAttentionThreads, sizeof(Shared<T, kDim>)},
               stream, {view, tiles, num_tiles});
      });
}

}  // namespace kvrelay::cuda
