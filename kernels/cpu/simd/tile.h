// The innermost loop of matrix products and of attention.
#pragma once

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// What a 32-bit lane of each operand holds: one float, or a pair of bf16 values with the earlier
// one in the upper half. Only AVX-512 BF16 multiplies pairs. It does so as two multiply-adds, upper
// halves first, so other targets get the same bits from the same values as floats.
enum class Term { kFloat, kPair };

template <Term kTerm>
HWY_INLINE Vec AddTerm(Vec a, Vec b, Vec sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kTerm == Term::kPair) {
    // Assembly, so that the code around it needs no more than plain AVX-512.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#else
  static_assert(kTerm == Term::kFloat);
#endif
  return hn::MulAdd(a, b, sum);
}

// kRows by kVectors running sums, held in registers. Each lane is one output and takes one term in
// each step, so the shape of a tile cannot change a bit.
template <int kRows, int kVectors, Term kTerm>
struct Tile {
  HWY_INLINE Tile() {
    KVRELAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = hn::Zero(kFloats);
  }

  HWY_INLINE void LoadFrom(const float* source, int64_t row_stride) {
    KVRELAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = Load(source + i / kVectors * row_stride + i % kVectors * kLanes);
    }
  }

  HWY_INLINE void StoreTo(float* target, int64_t row_stride) const {
    KVRELAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      Store(sums[i], target + i / kVectors * row_stride + i % kVectors * kLanes);
    }
  }

  // sums[r][v] += scalars[r * kScalarStride] * vectors.Get(v). The shorter side is held in
  // registers while the longer passes through one.
  template <int kScalarStride, class Vectors>
  HWY_INLINE void Step(const float* scalars, const Vectors& vectors) {
    if constexpr (kRows < kVectors) {
      Vec held[kRows];
      KVRELAY_UNROLL
      for (int r = 0; r < kRows; ++r) held[r] = Splat(scalars[r * kScalarStride]);
      KVRELAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec passing = vectors.Get(v);
        KVRELAY_UNROLL
        for (int r = 0; r < kRows; ++r) Add(r, v, held[r], passing);
      }
    } else {
      Vec held[kVectors];
      KVRELAY_UNROLL
      for (int v = 0; v < kVectors; ++v) held[v] = vectors.Get(v);
      KVRELAY_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec passing = Splat(scalars[r * kScalarStride]);
        KVRELAY_UNROLL
        for (int v = 0; v < kVectors; ++v) Add(r, v, passing, held[v]);
      }
    }
  }

  HWY_INLINE void Add(int r, int v, Vec scalar, Vec vector) {
    sums[r * kVectors + v] = AddTerm<kTerm>(scalar, vector, sums[r * kVectors + v]);
  }

  Vec sums[kRows * kVectors];
};

constexpr int RegistersOfTile(int num_rows, int num_vectors) {
  return num_rows * num_vectors + HWY_MIN(num_rows, num_vectors) + 1;
}

// The width of the widest Tile of `num_rows` that fits the registers: a power of two.
constexpr int WidestTile(int num_rows, int max_vectors, int num_reserved = 0) {
  int num_vectors = max_vectors;
  while (RegistersOfTile(num_rows, num_vectors) + num_reserved > kNumRegisters) {
    num_vectors /= 2;
  }
  return num_vectors;
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
