// Copies and rotates single heads. A whole warp must call each function, unless it says otherwise.
#pragma once

#include "kernels/cuda/kv_codes.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

inline constexpr int kWarpElements = kWarpSize * kEight;

// `num_threads` threads share the copy, and the caller is number `thread` among them.
__device__ inline void CopyBytes(const std::byte* from, std::byte* to, int64_t size, int thread,
                                 int num_threads) {
  if (size % kAccessBytes != 0 || !IsAlignedFor<uint4>(from) || !IsAlignedFor<uint4>(to)) {
    for (int64_t i = thread; i < size; i += num_threads) to[i] = from[i];
    return;
  }
  for (int64_t i = thread; i < size / kAccessBytes; i += num_threads) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

__device__ inline Heads HeadAt(float* values, int head_dim) {
  return {reinterpret_cast<std::byte*>(values), nullptr, DType::kF32, head_dim};
}

// One head of a row of activations.
__device__ inline Heads HeadAt(const Rows& rows, int row, int head, int head_dim) {
  const int64_t first = row * rows.stride + int64_t{head} * head_dim;
  return {static_cast<std::byte*>(rows.data) + first * SizeOf(rows.dtype), nullptr, rows.dtype,
          head_dim};
}

// Loads eight elements from dimension `d` on. A single thread may call this.
__device__ inline Eight LoadFromHead(const Heads& heads, int64_t index, int d) {
  const int64_t first = index * heads.head_dim + d;
  const int count = heads.head_dim - d;
  if (!HasScales(heads.dtype)) return LoadEight(heads.elements, heads.dtype, first, count);
  return LoadCodes(heads.elements + first, heads.dtype, count) * heads.scales[index];
}

// Computes the same scale as KvScaleOf().
__device__ inline float ScaleOf(const Heads& heads, int64_t index, DType dtype) {
  float largest = 0;
  for (int d = Lane() * kEight; d < heads.head_dim; d += kWarpElements) {
    const Eight eight = LoadFromHead(heads, index, d);
    KVRELAY_UNROLL
    for (const float value : eight.at)
      largest = fmaxf(largest, IsFinite(value) ? fabsf(value) : INFINITY);
  }
  largest = WarpMax(largest);
  return IsFinite(largest) ? fminf(largest / LargestCode(dtype), LargestScale(dtype)) : NAN;
}

// Converts as KvStore describes. The bits are those of Convert() and QuantizeKv().
__device__ inline void CopyHead(const Heads& from, int64_t from_index, const Heads& to,
                                int64_t to_index) {
  const int dim = from.head_dim;
  const bool has_scale = HasScales(to.dtype);
  if (from.dtype == to.dtype) {
    const int64_t size = dim * SizeOf(from.dtype);
    CopyBytes(from.elements + from_index * size, to.elements + to_index * size, size, Lane(),
              kWarpSize);
    if (has_scale && Lane() == 0) to.scales[to_index] = from.scales[from_index];
    return;
  }
  const float scale = has_scale ? ScaleOf(from, from_index, to.dtype) : 1;
  if (has_scale && Lane() == 0) to.scales[to_index] = scale;
  for (int d = Lane() * kEight; d < dim; d += kWarpElements) {
    const Eight eight = LoadFromHead(from, from_index, d);
    const int64_t first = to_index * dim + d;
    if (has_scale) {
      const auto quotient = [&](int i) { return scale > 0 ? eight.at[i] / scale : 0; };
      StoreCodes(EightOf(quotient), to.elements + first, to.dtype, dim - d);
    } else {
      StoreEight(eight, to.elements, to.dtype, first, dim - d);
    }
  }
}

// `cos_sin` is [cosines, sines][half].
template <typename T>
__device__ void RotateHead(T* values, const float* cos_sin, int half) {
  for (int first = Lane() * kEight; first < half; first += kWarpElements) {
    const int count = half - first;
    const Eight x = LoadEight(values + first, count), y = LoadEight(values + half + first, count);
    const Eight c = LoadEight(cos_sin + first, count), s = LoadEight(cos_sin + half + first, count);
    StoreEight(EightOf([&](int i) { return x.at[i] * c.at[i] - y.at[i] * s.at[i]; }),
               values + first, count);
    StoreEight(EightOf([&](int i) { return y.at[i] * c.at[i] + x.at[i] * s.at[i]; }),
               values + half + first, count);
  }
  SyncWarp();
}

}  // namespace kvrelay::cuda
