// What the kernels share: reductions over a warp, and elements of each type.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/cuda/simt.h"
#include "kernels/views.h"

namespace kvrelay::cuda {

__host__ __device__ constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int Min(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int Max(int a, int b) { return a > b ? a : b; }

// The grid of `count` items, `each` to a block.
inline unsigned BlocksFor(int64_t count, int each) {
  return static_cast<unsigned>(DivideUp(count, each));
}

__device__ inline float* RowOf(const Rows& rows, int index) {
  return rows.data + index * rows.stride;
}

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Lane() { return Thread() % kWarpSize; }
__device__ inline int Warp() { return Thread() / kWarpSize; }

// Over the lanes that differ only in the bits from `lowest` to `highest`; each gets the result.
__device__ inline float WarpSum(float value, int lowest = 1, int highest = kWarpSize / 2) {
  for (int mask = lowest; mask <= highest; mask *= 2) value += ShuffleXor(value, mask);
  return value;
}

// The same. It passes NaN over.
__device__ inline float WarpMax(float value, int lowest = 1, int highest = kWarpSize / 2) {
  for (int mask = lowest; mask <= highest; mask *= 2) value = fmaxf(value, ShuffleXor(value, mask));
  return value;
}

__device__ inline bool IsFinite(float value) { return fabsf(value) < INFINITY; }

// A value of any type at an address that is aligned for `Access`, read in one access.
template <typename T, typename Access = uint4>
__device__ T LoadAs(const void* address) {
  static_assert(sizeof(T) == sizeof(Access));
  const Access bits = *static_cast<const Access*>(address);
  T value;
  memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

__device__ inline float Widen(__half value) { return __half2float(value); }
__device__ inline float Widen(__nv_bfloat16 value) { return __bfloat162float(value); }

// As Convert() does it: a finite value stays finite.
template <typename T>
__device__ T Narrow(float value) {
  constexpr float kLargest = std::is_same_v<T, __half> ? 65504.0F : 0x1.fep127F;
  if (IsFinite(value)) value = fminf(fmaxf(value, -kLargest), kLargest);
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else {
    return __float2bfloat16_rn(value);
  }
}

// For int8, the integer without its scale.
__device__ inline float LoadElement(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kF16) return Widen(static_cast<const __half*>(data)[index]);
  if (dtype == DType::kBF16) return Widen(static_cast<const __nv_bfloat16*>(data)[index]);
  if (dtype == DType::kInt8) return static_cast<const int8_t*>(data)[index];
  return static_cast<const float*>(data)[index];
}

// Not for int8.
__device__ inline void StoreElement(float value, void* data, DType dtype, int64_t index) {
  if (dtype == DType::kF16) {
    static_cast<__half*>(data)[index] = Narrow<__half>(value);
  } else if (dtype == DType::kBF16) {
    static_cast<__nv_bfloat16*>(data)[index] = Narrow<__nv_bfloat16>(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

}  // namespace kvrelay::cuda
