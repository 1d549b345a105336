// Writing KV to pages and reading it out, in any type.
#include "kernels/cuda/device_math.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// By `num_threads` threads, of which this is number `thread`.
__device__ void CopyBytes(const std::byte* from, std::byte* to, int64_t size, int thread,
                          int num_threads) {
  if ((reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | size) %
          sizeof(uint4) !=
      0) {
    for (int64_t i = thread; i < size; i += num_threads) to[i] = from[i];
    return;
  }
  for (int64_t i = thread; i * sizeof(uint4) < size; i += num_threads) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

// By one warp, as KvStore describes. The bits are those of Convert(), KvScaleOf() and QuantizeKv().
__device__ void CopyHead(const Heads& from, int64_t from_index, const Heads& to, int64_t to_index) {
  const int dim = from.head_dim;
  if (from.dtype == to.dtype) {
    const int64_t size = dim * SizeOf(from.dtype);
    CopyBytes(from.elements + from_index * size, to.elements + to_index * size, size, Lane(),
              kWarpSize);
    if (from.dtype == DType::kInt8 && Lane() == 0) to.scales[to_index] = from.scales[from_index];
    return;
  }
  const float from_scale = from.dtype == DType::kInt8 ? from.scales[from_index] : 1;
  const auto load = [&](int d) {
    return LoadElement(from.elements, from.dtype, from_index * dim + d) * from_scale;
  };
  if (to.dtype != DType::kInt8) {
    for (int d = Lane(); d < dim; d += kWarpSize)
      StoreElement(load(d), to.elements, to.dtype, to_index * dim + d);
    return;
  }
  float largest = 0;
  for (int d = Lane(); d < dim; d += kWarpSize) {
    largest = fmaxf(largest, IsFinite(load(d)) ? fabsf(load(d)) : INFINITY);
  }
  largest = WarpMax(largest);
  const float scale = IsFinite(largest) ? fminf(largest / 127, 0x1.020406p121F) : NAN;
  if (Lane() == 0) to.scales[to_index] = scale;
  for (int d = Lane(); d < dim; d += kWarpSize) {
    const float integer = scale > 0 ? fminf(fmaxf(rintf(load(d) / scale), -127), 127) : 0;
    reinterpret_cast<int8_t*>(to.elements)[to_index * dim + d] = static_cast<int8_t>(integer);
  }
}

struct ExchangeWork {
  KvLayer layer;
  const PageId* pages;
  int first;
  int count;
  Heads block;
  bool gathers;
};

// A warp for each head.
__global__ void Exchange(ExchangeWork work) {
  const int index = static_cast<int>(blockIdx.x) * kWarps + Warp();
  const int row = index / work.layer.num_heads;
  if (row >= 2 * work.count) return;
  const int64_t stored = work.layer.HeadIndex(work.pages, work.first + row % work.count,
                                              row >= work.count, index % work.layer.num_heads);
  if (work.gathers) {
    CopyHead(work.layer.heads, stored, work.block, index);
  } else {
    CopyHead(work.block, index, work.layer.heads, stored);
  }
}

struct PageCopyWork {
  Heads heads;
  int64_t page_heads;
  int64_t num_pages;
  PageId from;
  PageId to;
};

// A block for each layer.
__global__ void CopyPage(PageCopyWork work) {
  const int64_t from = (blockIdx.x * work.num_pages + work.from) * work.page_heads;
  const int64_t to = (blockIdx.x * work.num_pages + work.to) * work.page_heads;
  const Heads& heads = work.heads;
  const int64_t size = heads.head_dim * SizeOf(heads.dtype);
  CopyBytes(heads.elements + from * size, heads.elements + to * size, work.page_heads * size,
            Thread(), kThreads);
  for (int i = Thread(); heads.dtype == DType::kInt8 && i < work.page_heads; i += kThreads) {
    heads.scales[to + i] = heads.scales[from + i];
  }
}

struct TurnsWork {
  RopeView rope;
  const RowPlace* rows;
  float* turns;
};

// The angles are those of AttentionSpec::RopeAngle().
__global__ void RopeTurns(TurnsWork work) {
  const RopeView& rope = work.rope;
  const int position = work.rows[blockIdx.x].position, half = rope.num_frequencies;
  float* turns = work.turns + int64_t{2} * half * blockIdx.x;
  for (int i = Thread(); i < half; i += kWarpSize) {
    const double angle = position >= rope.exact_from
                             ? position * double{rope.frequencies[i]}
                             : static_cast<float>(position) * rope.frequencies[i];
    turns[i] = static_cast<float>(cos(angle) * rope.magnitude);
    turns[i + half] = static_cast<float>(sin(angle) * rope.magnitude);
  }
}

struct StoringWork {
  AttentionView view;
  const float* turns;
  int half;
};

// A warp for each head of each row: queries, then keys, then values.
__global__ void RotateAndStore(StoringWork work) {
  const AttentionView& view = work.view;
  const int row = static_cast<int>(blockIdx.x),
            head = static_cast<int>(blockIdx.y) * kWarps + Warp();
  const int kv_head = head - view.num_heads, num_kv_heads = view.kv.num_heads;
  if (kv_head >= 2 * num_kv_heads) return;
  const int dim = view.kv.heads.head_dim, half = work.half;
  float* values = RowOf(view.queries, row) + int64_t{head} * dim;
  const float* turns = work.turns + int64_t{2} * half * row;
  for (int i = Lane(); kv_head < num_kv_heads && i < half; i += kWarpSize) {
    const float x = values[i], y = values[i + half];
    values[i] = x * turns[i] - y * turns[i + half];
    values[i + half] = y * turns[i] + x * turns[i + half];
  }
  if (kv_head < 0) return;
  SyncWarp();
  const RowPlace place = view.rows[row];
  CopyHead({reinterpret_cast<std::byte*>(values), nullptr, DType::kF32, dim}, 0, view.kv.heads,
           view.kv.HeadIndex(view.pages + place.first_page, place.slot, kv_head >= num_kv_heads,
                             kv_head % num_kv_heads));
}

}  // namespace

void LaunchExchange(const KvLayer& layer, const PageId* pages, int first, int count,
                    const Heads& block, bool gathers, const Stream& stream) {
  Launch(Exchange, {BlocksFor(int64_t{2} * count * layer.num_heads, kWarps), kThreads}, stream,
         {layer, pages, first, count, block, gathers});
}

void LaunchCopyPage(const KvLayer& first_layer, int num_layers, int num_pages, PageId from,
                    PageId to, const Stream& stream) {
  const int64_t page_heads = int64_t{2} * first_layer.page_size * first_layer.num_heads;
  Launch(CopyPage, {dim3(num_layers), kThreads}, stream,
         {first_layer.heads, page_heads, num_pages, from, to});
}

void LaunchRopeTurns(const RopeView& rope, const RowPlace* rows, int num_rows, float* turns,
                     const Stream& stream) {
  Launch(RopeTurns, {dim3(num_rows), kWarpSize}, stream, {rope, rows, turns});
}

void LaunchRotateAndStore(const AttentionView& view, const float* turns, int num_frequencies,
                          const Stream& stream) {
  const dim3 grid(view.queries.num_rows, BlocksFor(view.num_heads + 2 * view.kv.num_heads, kWarps));
  Launch(RotateAndStore, {grid, kThreads}, stream, {view, turns, num_frequencies});
}

}  // namespace kvrelay::cuda
