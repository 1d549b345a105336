// Reading and writing elements of each type, in accesses of 16 bytes wherever they are aligned.
#pragma once

#include "kernels/cuda/device_math.h"
#include "kernels/f16_range.h"

namespace kvrelay::cuda {

template <typename T, int kSize>
struct Pack {
  T at[kSize];
};

// What a thread takes of a row at a time.
inline constexpr int kEight = 8;
using Eight = Pack<float, kEight>;

// The widest accesses that make up a T.
template <typename T>
using WordOf =
    std::conditional_t<sizeof(T) % sizeof(uint4) == 0, uint4,
                       std::conditional_t<sizeof(T) == sizeof(uint64_t), uint64_t, uint32_t>>;
template <typename T>
using WordsOf = Pack<WordOf<T>, sizeof(T) / sizeof(WordOf<T>)>;

template <typename T>
__device__ bool IsAlignedFor(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(WordOf<T>) == 0;
}

template <typename To, typename From>
__device__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// Both need an address that IsAlignedFor<T>().
template <typename T>
__device__ T Load(const void* address) {
  const WordsOf<T> words = *static_cast<const WordsOf<T>*>(address);
  return BitCast<T>(words);
}
template <typename T>
__device__ void Store(const T& value, void* address) {
  *static_cast<WordsOf<T>*>(address) = BitCast<WordsOf<T>>(value);
}

inline constexpr float kLargestBf16 = 0x1.fep127F;

// As Convert() does it: a finite value never becomes an infinity.
template <typename T>
__device__ T Narrow(float value) {
  if constexpr (std::is_same_v<T, __half>) {
    if (IsFinite(value) && fabsf(value) >= kF16Overflow) value = NAN;
  } else if constexpr (sizeof(T) == 2) {
    // The last few floats would round up to infinity. This moves them by less than a step of bf16.
    if (IsFinite(value)) value = fminf(fmaxf(value, -kLargestBf16), kLargestBf16);
  }
  return static_cast<T>(value);
}

// Reads no more than `count` elements, and gives zeros for the rest.
template <typename T>
__device__ Eight LoadEight(const T* from, int count = kEight) {
  Eight eight;
  if (count >= kEight && IsAlignedFor<Pack<T, kEight>>(from)) {
    const auto held = Load<Pack<T, kEight>>(from);
    KVRELAY_UNROLL
    for (int i = 0; i < kEight; ++i) eight.at[i] = static_cast<float>(held.at[i]);
  } else {
    KVRELAY_UNROLL
    for (int i = 0; i < kEight; ++i) eight.at[i] = i < count ? static_cast<float>(from[i]) : 0;
  }
  return eight;
}

// Writes no more than `count` elements.
template <typename T>
__device__ void StoreEight(const Eight& eight, T* to, int count = kEight) {
  Pack<T, kEight> held;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) held.at[i] = Narrow<T>(eight.at[i]);
  if (count >= kEight && IsAlignedFor<decltype(held)>(to)) return Store(held, to);
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) {
    if (i < count) to[i] = held.at[i];
  }
}

// Calls `use` with `data` as a pointer to elements of `dtype`, which must be a type without scales:
// kv_codes.h has the others. A kernel thus serves all float types at the cost of one branch, which
// all its threads take alike.
template <typename Use>
__device__ auto WithElements(void* data, DType dtype, Use use) {
  if (dtype == DType::kF16) return use(static_cast<__half*>(data));
  if (dtype == DType::kBF16) return use(static_cast<__nv_bfloat16*>(data));
  return use(static_cast<float*>(data));
}

// LoadEight() and StoreEight() from element `index` on, for a type that is known only at run time.
__device__ inline Eight LoadEight(const void* data, DType dtype, int64_t index, int count) {
  return WithElements(const_cast<void*>(data), dtype,
                      [&](const auto* from) { return LoadEight(from + index, count); });
}
__device__ inline void StoreEight(const Eight& eight, void* data, DType dtype, int64_t index,
                                  int count) {
  WithElements(data, dtype, [&](auto* to) { StoreEight(eight, to + index, count); });
}

template <typename T>
__device__ void StoreOne(float value, T* to) {
  *to = Narrow<T>(value);
}

// One element of a tensor of any float type.
__device__ inline float LoadOne(const Rows& rows, int row, int col) {
  const int64_t index = row * rows.stride + col;
  return WithElements(rows.data, rows.dtype,
                      [&](const auto* from) { return static_cast<float>(from[index]); });
}
__device__ inline void StoreOne(float value, const Rows& rows, int row, int col) {
  const int64_t index = row * rows.stride + col;
  WithElements(rows.data, rows.dtype, [&](auto* to) { StoreOne(value, to + index); });
}

template <typename T>
__device__ void StorePair(float first, float second, T* to) {
  const Pack<T, 2> pair = {{Narrow<T>(first), Narrow<T>(second)}};
  if (IsAlignedFor<Pack<T, 2>>(to)) return Store(pair, to);
  to[0] = pair.at[0];
  to[1] = pair.at[1];
}

// Two values that are well within the range of T, as one operand of the tensor cores.
template <typename T>
__device__ uint32_t RoundPair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return BitCast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return BitCast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

// The eight values of element(i).
template <typename Element>
__device__ Eight EightOf(Element element) {
  Eight eight;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) eight.at[i] = element(i);
  return eight;
}

__device__ inline Eight operator+(const Eight& a, const Eight& b) {
  return EightOf([&](int i) { return a.at[i] + b.at[i]; });
}
__device__ inline Eight operator*(const Eight& a, float factor) {
  return EightOf([&](int i) { return a.at[i] * factor; });
}

__device__ inline float Sum(const Eight& eight) {
  float sum = 0;
  KVRELAY_UNROLL
  for (const float value : eight.at) sum += value;
  return sum;
}

}  // namespace kvrelay::cuda
