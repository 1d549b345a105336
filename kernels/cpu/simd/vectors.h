// What the kernels share. The headers of this folder are the parts of kernels.cc, which is compiled
// once for each instruction set. Code between HWY_BEFORE_NAMESPACE() and HWY_AFTER_NAMESPACE() uses
// no lambdas, because not every compiler gives a lambda the instruction set of the code around it.
#pragma once

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/scratch.h"
#include "kernels/dtype.h"

// An array of vectors stays in registers only if every loop over it is fully unrolled.
#define KVRELAY_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using Vec = hn::Vec<FloatTag>;

inline constexpr FloatTag kFloats;
inline constexpr WordTag kWords;
inline constexpr int kLanes = HWY_LANES(float);
inline constexpr int kNumRegisters = HWY_ARCH_ARM || kLanes == 16 ? 32 : 16;

HWY_INLINE Vec Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vec Load(const float* source) { return hn::LoadU(kFloats, source); }
HWY_INLINE void Store(Vec v, float* target) { hn::StoreU(v, kFloats, target); }
HWY_INLINE float SumOf(Vec v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

// The first `count` lanes, or all if there are fewer; the others are zero. With these the tail of a
// row goes through the same arithmetic as its body.
HWY_INLINE Vec LoadUpTo(const float* source, int count) {
  if (HWY_LIKELY(count >= kLanes)) return Load(source);
  float lanes[kLanes] = {};
  std::memcpy(lanes, source, count * sizeof(float));
  return Load(lanes);
}

HWY_INLINE void StoreUpTo(Vec v, float* target, int count) {
  if (HWY_LIKELY(count >= kLanes)) return Store(v, target);
  float lanes[kLanes];
  Store(v, lanes);
  std::memcpy(target, lanes, count * sizeof(float));
}

template <DType kType>
HWY_INLINE Vec LoadWidened(const std::byte* source) {
  if constexpr (kType == DType::kF32) {
    return Load(reinterpret_cast<const float*>(source));
  } else if constexpr (kType == DType::kBF16) {
    const auto narrow =
        hn::LoadU(hn::Rebind<uint16_t, FloatTag>(), reinterpret_cast<const uint16_t*>(source));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, narrow)));
  } else {
    const auto narrow = hn::LoadU(hn::Rebind<hwy::float16_t, FloatTag>(),
                                  reinterpret_cast<const hwy::float16_t*>(source));
    const Vec wide = hn::PromoteTo(kFloats, narrow);
    if constexpr (HWY_TARGET != HWY_SSSE3) return wide;
    // Highway's emulation turns infinities and NaNs into numbers from 65536 up.
    const Vec exponent = hn::BitCast(kFloats, hn::Set(kWords, 0x7F800000));
    return hn::Or(wide, hn::IfThenElseZero(hn::Gt(hn::Abs(wide), Splat(65504)), exponent));
  }
}

// Asks for the cache lines of kBytes bytes. A prefetch may point anywhere, so it takes an integer.
template <int kBytes>
HWY_INLINE void Prefetch(uintptr_t address) {
  KVRELAY_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
}

HWY_INLINE uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// e^x for x <= 0, within 3e-7 of its value. NaN stays NaN. Below e^-64 it gives zero: such a term
// cannot move a float sum that includes e^0, and its products would be slow denormals.
HWY_INLINE Vec ExpOfNonPositive(Vec x) {
  // x = n ln 2 + r. Adding `magic` rounds to an integer, and leaves n + 127 in the lowest bits.
  const Vec magic = Splat(0x1.8p23F + 127);
  const Vec biased = hn::MulAdd(x, Splat(1.44269504F), magic);
  const Vec n = hn::Sub(biased, magic);
  const Vec two_to_n = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, biased)));
  // ln 2 comes in two parts, the first so short that its product with n is exact.
  const Vec r = hn::MulAdd(n, Splat(-1.42860682e-6F), hn::MulAdd(n, Splat(-0x1.62e4p-1F), x));

  // Taylor's series to r^6, in pairs of terms to shorten the chain of dependencies.
  const Vec r2 = hn::Mul(r, r);
  Vec series =
      hn::MulAdd(r2, Splat(1.0F / 720), hn::MulAdd(r, Splat(1.0F / 120), Splat(1.0F / 24)));
  series = hn::MulAdd(r2, series, hn::MulAdd(r, Splat(1.0F / 6), Splat(0.5F)));
  series = hn::Add(hn::MulAdd(r2, series, r), Splat(1));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-64)), hn::Mul(series, two_to_n));
}

// cap * tanh(x / cap), within 1e-6 of its value. NaN stays NaN.
HWY_INLINE Vec SoftCapped(Vec x, float cap) {
  const Vec u = hn::Mul(hn::Abs(x), Splat(1 / cap));
  const Vec one = Splat(1);
  const Vec e = ExpOfNonPositive(hn::Mul(u, Splat(-2)));
  const Vec far = hn::Div(hn::Mul(hn::Sub(one, e), Splat(cap)), hn::Add(one, e));
  // Near zero, 1 - e cancels. There it takes Taylor's series of tanh(u) / u, to u^8.
  const Vec u2 = hn::Mul(u, u);
  Vec series = hn::MulAdd(u2, Splat(62.0F / 2835), Splat(-17.0F / 315));
  series = hn::MulAdd(u2, hn::MulAdd(u2, series, Splat(2.0F / 15)), Splat(-1.0F / 3));
  const Vec near = hn::Mul(x, hn::MulAdd(u2, series, one));
  return hn::IfThenElse(hn::Lt(u, Splat(0.3F)), near, hn::CopySign(far, x));
}

// kRows by kVectors running sums, held in registers. Each lane is one output and takes one
// multiply-add for each step, so the shape of a tile cannot change a bit.
template <int kRows, int kVectors>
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
    sums[r * kVectors + v] = hn::MulAdd(scalar, vector, sums[r * kVectors + v]);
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
