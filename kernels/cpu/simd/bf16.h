// Rounds the operands of products to bf16, and arranges them as the terms of a Tile.
#pragma once

#include <limits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

HWY_INLINE Vec FlushTiny(Vec x) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), Splat(kLeastBf16Operand)), x);
}

// Drops the lower half of each float, after adding `increment` to its bits.
HWY_INLINE Vec UpperHalves(Vec x, hn::Vec<WordTag> increment) {
  const auto bits = hn::Add(hn::BitCast(kWords, x), increment);
  return hn::BitCast(kFloats, hn::And(bits, hn::Set(kWords, 0xFFFF0000)));
}

// To nearest, with ties to even. A NaN is kept apart, because the carry could make it a number.
HWY_INLINE Vec RoundToBf16(Vec x) {
  const auto is_odd = hn::And(hn::ShiftRight<16>(hn::BitCast(kWords, x)), hn::Set(kWords, 1));
  const Vec rounded = UpperHalves(x, hn::Add(is_odd, hn::Set(kWords, 0x7FFF)));
  return hn::IfThenElse(hn::Eq(x, x), rounded, Splat(std::numeric_limits<float>::quiet_NaN()));
}

#if HWY_TARGET == HWY_AVX3

// Rounds 32 floats as RoundToBf16() does, and pairs each even one with the next.
HWY_INLINE Vec RoundToPairs(Vec first, Vec second) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(second.raw), "v"(first.raw));
  return {_mm512_castsi512_ps(_mm512_rol_epi32(halves, 16))};
}

// The same for floats that bf16 holds exactly.
HWY_INLINE Vec JoinToPairs(Vec first, Vec second) {
  // Word i takes its upper half from that of float 2i, and its lower from that of float 2i + 1.
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x40004)),
                                         _mm512_set1_epi32(0x10003));
  return {_mm512_castsi512_ps(_mm512_permutex2var_epi16(_mm512_castps_si512(first.raw), order,
                                                        _mm512_castps_si512(second.raw)))};
}

// Pairs each of 16 bf16 values at `earlier` with its counterpart at `later`.
HWY_INLINE Vec ZipToPairs(const std::byte* earlier, const std::byte* later) {
  const __m512i both = _mm512_inserti64x4(
      _mm512_castsi256_si512(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(earlier))),
      _mm256_loadu_si256(reinterpret_cast<const __m256i*>(later)), 1);
  // Word i takes its upper half from element i, and its lower from element 16 + i.
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order =
      _mm512_or_si512(_mm512_slli_epi32(lanes, 16), _mm512_add_epi32(lanes, _mm512_set1_epi32(16)));
  return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, both))};
}

#else

// Only code for Term::kPair calls these, and no other target instantiates it.
Vec RoundToPairs(Vec first, Vec second);
Vec JoinToPairs(Vec first, Vec second);
Vec ZipToPairs(const std::byte* earlier, const std::byte* later);

#endif

// The vector of terms that begins with x[0] * factor. From x[count] on, the inputs are zero.
template <InputForm kForm>
HWY_INLINE Vec LoadTerms(const float* x, int count, Vec factor) {
  const Vec first = hn::Mul(LoadUpTo(x, count), factor);
  if constexpr (kForm == InputForm::kF32) {
    return first;
  } else if constexpr (kForm == InputForm::kBf16) {
    return RoundToBf16(FlushTiny(first));
  } else {
    const Vec second =
        count > kLanes ? hn::Mul(LoadUpTo(x + kLanes, count - kLanes), factor) : hn::Zero(kFloats);
    return RoundToPairs(FlushTiny(first), FlushTiny(second));
  }
}

inline void NarrowToBf16(const float* values, int count, std::byte* out) {
  const hn::Rebind<uint16_t, FloatTag> halves;
  for (int i = 0; i < count; i += kLanes, out += kLanes * sizeof(uint16_t)) {
    const Vec value = FlushTiny(LoadUpTo(values + i, count - i));
    // As in Convert(), the largest floats are cut off instead, so that none becomes an infinity.
    const Vec rounded =
        hn::IfThenElse(hn::Gt(hn::Abs(value), Splat(0x1.fep127F)), value, RoundToBf16(value));
    const auto upper = hn::ShiftRight<16>(hn::BitCast(kWords, rounded));
    uint16_t narrow[kLanes];
    hn::StoreU(hn::TruncateTo(halves, upper), halves, narrow);
    if (HWY_LIKELY(count - i >= kLanes)) {
      std::memcpy(out, narrow, sizeof narrow);
    } else {
      std::memcpy(out, narrow, (count - i) * sizeof(uint16_t));
    }
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
