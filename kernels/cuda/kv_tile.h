// Bringing slots of one KV head from their pages, for both kinds of attention.
#pragma once

#include "kernels/cuda/device_math.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

inline constexpr int kTileSlots = 32;
inline constexpr int kAttentionThreads = 128;

// The slots of one head from `first` on that lie before `end`.
struct KvTile {
  const PageId* pages;
  int head;
  int first;
  int end;
};

template <typename T>
struct Piece {
  static constexpr int kSize = sizeof(uint4) / sizeof(T);
  T elements[kSize];
};

template <typename T, typename Put>
__device__ void VisitPieces(const KvLayer& kv, const KvTile& tile, bool is_value, Put put) {
  constexpr int kSize = Piece<T>::kSize;
  const int dim = kv.heads.head_dim, num_pieces = dim / kSize;
  for (int i = Thread(); i < kTileSlots * num_pieces; i += kAttentionThreads) {
    const int slot = i / num_pieces, d = i % num_pieces * kSize;
    Piece<T> piece{};
    float scale = 1;
    if (tile.first + slot < tile.end) {
      const int64_t head = kv.HeadIndex(tile.pages, tile.first + slot, is_value, tile.head);
      piece = LoadAs<Piece<T>>(kv.heads.elements + (head * dim + d) * sizeof(T));
      if constexpr (sizeof(T) == 1) scale = kv.heads.scales[head];
    }
    KVRELAY_UNROLL
    for (int k = 0; k < kSize; ++k) put(slot, d + k, static_cast<float>(piece.elements[k]) * scale);
  }
}

// The whole block calls put(slot in the tile, dimension, value) once for each element. Slots past
// the end are not read, as they may hold NaN, and give zeros.
template <typename Put>
__device__ void VisitTile(const KvLayer& kv, const KvTile& tile, bool is_value, Put put) {
  const Heads& heads = kv.heads;
  const int dim = heads.head_dim;
  if (dim * SizeOf(heads.dtype) % sizeof(uint4) == 0) {
    if (heads.dtype == DType::kF16) return VisitPieces<__half>(kv, tile, is_value, put);
    if (heads.dtype == DType::kBF16) return VisitPieces<__nv_bfloat16>(kv, tile, is_value, put);
    if (heads.dtype == DType::kInt8) return VisitPieces<int8_t>(kv, tile, is_value, put);
    return VisitPieces<float>(kv, tile, is_value, put);
  }
  for (int i = Thread(); i < kTileSlots * dim; i += kAttentionThreads) {
    float value = 0;
    if (tile.first + i / dim < tile.end) {
      const int64_t head = kv.HeadIndex(tile.pages, tile.first + i / dim, is_value, tile.head);
      value = LoadElement(heads.elements, heads.dtype, head * dim + i % dim);
      if (heads.dtype == DType::kInt8) value *= heads.scales[head];
    }
    put(i / dim, i % dim, value);
  }
}

}  // namespace kvrelay::cuda
