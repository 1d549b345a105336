// Writing KV to pages and reading it out, in any type.
#include <numbers>

#include "kernels/cuda/attention_launches.h"
#include "kernels/cuda/heads.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// The angle is reduced modulo 2 pi in double precision, because a float would be far too coarse.
__device__ void SetCosSin(double angle, float magnitude, float* cosine, int half) {
  constexpr double kFullTurn = 2 * std::numbers::pi;
  const auto rest = static_cast<float>(angle - kFullTurn * rint(angle / kFullTurn));
  cosine[0] = cosf(rest) * magnitude;
  cosine[half] = sinf(rest) * magnitude;
}

// A warp for each head.
__global__ void Exchange(KvExchange work) {
  const int num_heads = work.block.num_heads,
            index = static_cast<int>(blockIdx.x) * kWarps + Warp();
  const int slot = index / num_heads, head = index % num_heads;
  const bool is_value = blockIdx.y == 1;
  if (slot >= work.count) return;
  const int64_t inside =
      work.layer.HeadIndex({work.pages}, work.first + slot, is_value, work.first_head + head);
  const int64_t outside = work.block.HeadIndex(work.block_first + slot, is_value, head);
  if (work.gathers) {
    CopyHead(work.layer.heads, inside, work.block.heads, outside);
  } else {
    CopyHead(work.block.heads, outside, work.layer.heads, inside);
  }
}

// The first half of an edit copies slots to scratch memory, rotating keys. A block takes one slot.
__global__ void ReadEditedSlots(EditView edit) {
  const KvLayer& layer = edit.layer;
  const int index = static_cast<int>(blockIdx.x), half = edit.rope.num_frequencies;
  const SlotEdit slot = edit.slots[index];
  const bool is_rotated = slot.from_position != slot.to_position;
  float* const cos_sin = SharedMemory<float[kMaxHeadDim]>()[kWarps];
  float* const key = SharedMemory<float[kMaxHeadDim]>()[Warp()];
  for (int i = Thread(); is_rotated && i < half; i += kThreads) {
    const double angle =
        edit.rope.Angle(slot.to_position, i) - edit.rope.Angle(slot.from_position, i);
    SetCosSin(angle, 1, cos_sin + i, half);
  }
  SyncBlock();
  for (int i = Warp(); i < 2 * layer.num_heads; i += kWarps) {
    const bool is_value = i >= layer.num_heads;
    Heads from = layer.heads;
    int64_t from_index =
        layer.HeadIndex({edit.old_pages}, slot.from, is_value, i % layer.num_heads);
    if (is_rotated && !is_value) {
      const Heads wide = HeadAt(key, from.head_dim);
      CopyHead(from, from_index, wide, 0);
      SyncWarp();
      RotateHead(key, cos_sin, half);
      from = wide;
      from_index = 0;
    }
    CopyHead(from, from_index, edit.block.heads,
             edit.block.HeadIndex(index, is_value, i % layer.num_heads));
    SyncWarp();
  }
}

// The second half writes them to their new pages.
__global__ void WriteEditedSlots(EditView edit) {
  const KvLayer& layer = edit.layer;
  const int index = static_cast<int>(blockIdx.x);
  for (int i = Warp(); i < 2 * layer.num_heads; i += kWarps) {
    const bool is_value = i >= layer.num_heads;
    CopyHead(
        edit.block.heads, edit.block.HeadIndex(index, is_value, i % layer.num_heads), layer.heads,
        layer.HeadIndex({edit.new_pages}, edit.slots[index].to, is_value, i % layer.num_heads));
  }
}

struct PageCopyWork {
  Heads heads;
  int64_t page_heads;
  int64_t layer_heads;
  int64_t from;  // the first head of each page
  int64_t to;
};

// A block for each layer.
__global__ void CopyPage(PageCopyWork work) {
  const int64_t from = blockIdx.x * work.layer_heads + work.from;
  const int64_t to = blockIdx.x * work.layer_heads + work.to;
  const Heads& heads = work.heads;
  const int64_t size = heads.head_dim * SizeOf(heads.dtype);
  CopyBytes(heads.elements + from * size, heads.elements + to * size, work.page_heads * size,
            Thread(), kThreads);
  for (int i = Thread(); HasScales(heads.dtype) && i < work.page_heads; i += kThreads) {
    heads.scales[to + i] = heads.scales[from + i];
  }
}

struct CosSinWork {
  RopeView rope;
  const RowPlace* rows;
  float* cos_sin;
};

__global__ void RopeCosSin(CosSinWork work) {
  RopeView rope = work.rope;
  const int position = work.rows[blockIdx.x].position, half = rope.num_frequencies;
  if (work.rows[blockIdx.x].is_long != 0) rope.frequencies += half;
  float* cos_sin = work.cos_sin + int64_t{2} * half * blockIdx.x;
  for (int i = Thread(); i < half; i += kWarpSize) {
    SetCosSin(rope.Angle(position, i), rope.magnitude, cos_sin + i, half);
  }
}

struct StoringWork {
  AttentionView view;
  const float* cos_sin;
  int half;
};

// A warp for each head of each row: queries, then keys, then values.
__global__ void RotateAndStore(StoringWork work) {
  const AttentionView& view = work.view;
  const int row = static_cast<int>(blockIdx.x),
            head = static_cast<int>(blockIdx.y) * kWarps + Warp();
  const int kv_head = head - view.num_heads, num_kv_heads = view.kv.num_heads;
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (kv_head >= 2 * num_kv_heads) return;
  const int dim = view.kv.heads.head_dim, half = work.half;
  const Heads own = HeadAt(view.queries, row, head, dim);
  const RowPlace place = view.rows[row];
  WithElements(own.elements, own.dtype, [&](auto* values) {
    if (kv_head < num_kv_heads) RotateHead(values, work.cos_sin + int64_t{2} * half * row, half);
    if (kv_head >= 0 || place.query_scale == 1) return;
    for (int i = Lane(); i < dim; i += kWarpSize) {
      StoreOne(static_cast<float>(values[i]) * place.query_scale, values + i);
    }
  });
  if (kv_head < 0) return;
  CopyHead(own, 0, view.kv.heads,
           view.kv.HeadIndex({view.pages, place.first_page}, place.mask.slot,
                             kv_head >= num_kv_heads, kv_head % num_kv_heads));
}

}  // namespace

void LaunchExchange(const KvExchange& exchange, const Stream& stream) {
  const dim3 grid(BlocksFor(int64_t{exchange.count} * exchange.block.num_heads, kWarps), 2);
  Launch(Exchange, {grid, kThreads}, stream, exchange);
}

void LaunchEdit(const EditView& edit, const Stream& stream) {
  const dim3 grid(edit.block.num_slots);
  Launch(ReadEditedSlots, {grid, kThreads, sizeof(float[kWarps + 1][kMaxHeadDim])}, stream, edit);
  Launch(WriteEditedSlots, {grid, kThreads}, stream, edit);
}

void LaunchCopyPage(const KvLayer& first_layer, int num_layers, int64_t layer_heads, PageId from,
                    PageId to, const Stream& stream) {
  const int64_t page_heads = first_layer.page_heads(), step = page_heads * first_layer.page_stride;
  Launch(CopyPage, {dim3(num_layers), kThreads}, stream,
         {first_layer.heads, page_heads, layer_heads, from * step, to * step});
}

void LaunchRopeCosSin(const RopeView& rope, const RowPlace* rows, int num_rows, float* cos_sin,
                      const Stream& stream) {
  Launch(RopeCosSin, {dim3(num_rows), kWarpSize}, stream, {rope, rows, cos_sin});
}

void LaunchRotateAndStore(const AttentionView& view, const float* cos_sin, int num_frequencies,
                          const Stream& stream) {
  const dim3 grid(view.queries.num_rows, BlocksFor(view.num_heads + 2 * view.kv.num_heads, kWarps));
  LaunchEarly(RotateAndStore, {grid, kThreads}, stream, {view, cos_sin, num_frequencies});
}

}  // namespace kvrelay::cuda
