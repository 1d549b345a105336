// What the kernels share: where a thread is, and reductions.
#pragma once

#include <cmath>

#include "kernels/cuda/simt.h"
#include "kernels/views.h"

namespace kvrelay::cuda {

// std::min and std::max take references, and device code cannot refer to a host constant.
template <typename T>
__host__ __device__ constexpr T Min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
__host__ __device__ constexpr T Max(T a, T b) {
  return a > b ? a : b;
}

// The grid of `count` items, `each` to a block.
inline unsigned BlocksFor(int64_t count, int each) {
  return static_cast<unsigned>(DivideUp(count, each));
}

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ inline bool IsFinite(float value) { return fabsf(value) < INFINITY; }

__device__ inline float SoftCapped(float value, float cap) {
  return cap * tanhf(value * (1 / cap));
}

// Reduces over each group of `num_lanes` neighbouring lanes. Every lane gets the result.
template <typename T, typename Combine>
__device__ T WarpReduce(T value, Combine combine, int num_lanes = kWarpSize) {
  KVRELAY_UNROLL
  for (int mask = 1; mask < num_lanes; mask *= 2) value = combine(value, ShuffleXor(value, mask));
  return value;
}

template <typename T>
__device__ T WarpSum(T value, int num_lanes = kWarpSize) {
  return WarpReduce(
      value, [](T a, T b) { return a + b; }, num_lanes);
}

// Ignores NaN.
__device__ inline float WarpMax(float value, int num_lanes = kWarpSize) {
  return WarpReduce(
      value, [](float a, float b) { return fmaxf(a, b); }, num_lanes);
}

// Reduces over the block. Every thread gets the result. Uses the first kWarps values of shared
// memory.
template <int kWarps, typename T, typename Combine>
__device__ T BlockReduce(T value, Combine combine) {
  T* const of_warps = SharedMemory<T>();
  value = WarpReduce(value, combine);
  if (Lane() == 0) of_warps[Warp()] = value;
  SyncBlock();
  value = WarpReduce(of_warps[Lane() % kWarps], combine, kWarps);
  SyncBlock();
  return value;
}

template <int kWarps, typename T>
__device__ T BlockSum(T value) {
  return BlockReduce<kWarps>(value, [](T a, T b) { return a + b; });
}

}  // namespace kvrelay::cuda
