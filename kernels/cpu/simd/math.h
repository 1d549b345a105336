// Sums and functions that give the same bits on every target. They use no fused multiply-add,
// because SSSE3 has none, and nothing in them depends on the width of a vector.
#pragma once

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// A long sum is kept in this many virtual lanes. Element i goes to lane i % kSumLanes.
inline constexpr int kSumLanes = 16;
inline constexpr int kSumVectors = kSumLanes / kLanes;

struct LaneSums {
  HWY_INLINE LaneSums() {
    KVRELAY_UNROLL
    for (int v = 0; v < kSumVectors; ++v) vectors[v] = hn::Zero(kFloats);
  }

  // Adds the elements from `index` on, which is a multiple of kLanes.
  HWY_INLINE void Add(unsigned index, Vec elements) {
    Vec& sums = vectors[index / kLanes % kSumVectors];
    sums = hn::Add(sums, elements);
  }

  HWY_INLINE void Scale(Vec factor) {
    KVRELAY_UNROLL
    for (int v = 0; v < kSumVectors; ++v) vectors[v] = hn::Mul(vectors[v], factor);
  }

  // Adds the upper half of the lanes to the lower, until one is left.
  HWY_INLINE float Total() const {
    float lanes[kSumLanes];
    KVRELAY_UNROLL
    for (int v = 0; v < kSumVectors; ++v) Store(vectors[v], lanes + v * kLanes);
    KVRELAY_UNROLL
    for (int half = kSumLanes / 2; half > 0; half /= 2) {
      KVRELAY_UNROLL
      for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }

  Vec vectors[kSumVectors];
};

// c[0] + c[1] x + c[2] x^2 and so on, by Horner's rule.
template <int kCount>
HWY_INLINE Vec Polynomial(Vec x, const float (&c)[kCount]) {
  Vec sum = Splat(c[kCount - 1]);
  KVRELAY_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = hn::Add(hn::Mul(sum, x), Splat(c[i]));
  return sum;
}

// A minimax fit of 2^r for r from -1/2 to 1/2, with a relative error of 1e-7.
inline constexpr float kExp2Series[] = {
    1, 0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151299F, 0.00132647273F};

inline constexpr float kLog2OfE = 1.44269504F;

// 2^x for x < 127. NaN stays NaN. Below 2^-46 it gives zero: even a million such terms cannot move
// a float sum that includes 2^0, and every other result is above kLeastBf16Operand.
template <int kCount>
HWY_INLINE Vec Exp2(Vec x, const float (&series)[kCount]) {
  // x = n + r, where n is the nearest integer. Both ways to find and apply n are exact.
  const Vec least = Splat(-46);
#if HWY_TARGET == HWY_AVX3
  const Vec r = {_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
  return {_mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x.raw, least.raw, _CMP_NLT_UQ),
                                 Polynomial(r, series).raw, hn::Sub(x, r).raw)};
#else
  // Adding `magic` rounds to an integer, and leaves n + 127 in the lowest bits.
  const Vec magic = Splat(0x1.8p23F + 127);
  const Vec biased = hn::Add(x, magic);
  const Vec two_to_n = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, biased)));
  const Vec two_to_r = Polynomial(hn::Sub(x, hn::Sub(biased, magic)), series);
  return hn::IfThenZeroElse(hn::Lt(x, least), hn::Mul(two_to_r, two_to_n));
#endif
}

HWY_INLINE Vec Exp2(Vec x) { return Exp2(x, kExp2Series); }

// cap * tanh(x / cap), within 1e-6 of its value. NaN stays NaN.
HWY_INLINE Vec SoftCapped(Vec x, float cap) {
  const Vec u = hn::Mul(hn::Abs(x), Splat(1 / cap));
  const Vec one = Splat(1);
  const Vec e = Exp2(hn::Mul(u, Splat(-2 * kLog2OfE)));
  const Vec far = hn::Div(hn::Mul(hn::Sub(one, e), Splat(cap)), hn::Add(one, e));
  // Near zero, 1 - e cancels. There it takes Taylor's series of tanh(u) / u, in powers of u^2.
  constexpr float kSeries[] = {1, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835};
  const Vec near = hn::Mul(x, Polynomial(hn::Mul(u, u), kSeries));
  return hn::IfThenElse(hn::Lt(u, Splat(0.3F)), near, hn::CopySign(far, x));
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
