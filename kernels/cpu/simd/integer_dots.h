// Ways to multiply a block of quantised weights by a block of rounded inputs. A lane is one output.
// All give the exact integer, so the choice between them cannot change a bit.
//
// Each method is a class that is built on one block of weights, and has:
//   Input, Prepare(integers, input)   the form in which it wants the inputs
//   Start(v, input)                   the sums of vector v before the first quad
//   Weights(quad, v), Inputs(input, quad), Step(sums, weights, inputs)
//   Finish(sums, input)
#pragma once

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/vectors.h"
#include "kernels/quantized.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using Ints = hn::Vec<IntTag>;

inline constexpr IntTag kInts;
inline constexpr int kBlockVectors = kBlockOutputs / kLanes;
inline constexpr int kBlockQuads = kBlockInputs / kQuadInputs;

template <class Integer>
struct InputBlock {
  Integer integers[kBlockInputs];
  float scale;
  int32_t correction;  // Cancels the offset that the method adds to the sums.
};
static_assert(sizeof(InputBlock<int16_t>) <= kMaxInputBlockBytes);

// Keeps the compiler from regrouping a chain of additions, which makes it spill.
HWY_INLINE Ints Pinned(Ints v) {
#if HWY_ARCH_X86
  asm("" : "+v"(v.raw));
#else
  asm("" : "+w"(v.raw));
#endif
  return v;
}

HWY_INLINE Ints SplatWord(const void* source) {
  int32_t word;
  std::memcpy(&word, source, sizeof word);
  return hn::Set(kInts, word);
}

// The stored integers of a quad: signed bytes for int8, and bytes from 0 to 15 for int4.
template <WeightFormat kFormat>
HWY_INLINE Ints LoadQuad(const std::byte* block, int quad, int v) {
  const int row = kFormat == WeightFormat::kInt4 ? quad / 2 : quad;
  const Ints bytes = hn::LoadU(kInts, reinterpret_cast<const int32_t*>(block + kBlockScaleBytes) +
                                          row * kBlockOutputs + v * kLanes);
  if constexpr (kFormat == WeightFormat::kInt8) return bytes;
  return hn::And(quad % 2 == 0 ? bytes : hn::ShiftRight<4>(bytes), hn::Set(kInts, 0x0F0F0F0F));
}

// For weights that are multiplied as bytes, kOffset above their value.
template <int kOffset>
struct ByteInputs {
  using Input = InputBlock<int8_t>;

  static HWY_INLINE void Prepare(const int32_t* integers, Input& input) {
    int32_t sum = 0;
    for (int k = 0; k < kBlockInputs; ++k) sum += integers[k];
    for (int k = 0; k < kBlockInputs; ++k) input.integers[k] = static_cast<int8_t>(integers[k]);
    input.correction = -kOffset * sum;
  }

  static HWY_INLINE Ints Inputs(const Input& input, int quad) {
    return SplatWord(input.integers + quad * kQuadInputs);
  }
};

// Four products of bytes in a lane. On x86 that is VNNI, whose weights must be unsigned. The
// instructions are written as assembly so that the code around them needs no more than its target.
template <WeightFormat kFormat, bool kHasDot>
struct ByteDot : ByteInputs<kFormat == WeightFormat::kInt4 ? kInt4Offset : HWY_ARCH_X86 * 128> {
  using Input = InputBlock<int8_t>;

  HWY_INLINE explicit ByteDot(const std::byte* weights) : block(weights) {}
  HWY_INLINE Ints Start(int, const Input& input) const { return hn::Set(kInts, input.correction); }
  static HWY_INLINE Ints Finish(Ints sums, const Input&) { return sums; }

  HWY_INLINE Ints Weights(int quad, int v) const {
    const Ints bytes = LoadQuad<kFormat>(block, quad, v);
    if constexpr (kFormat == WeightFormat::kInt4 || !HWY_ARCH_X86) return bytes;
    return hn::Xor(bytes, hn::Set(kInts, static_cast<int32_t>(0x80808080)));
  }

  static HWY_INLINE Ints Step(Ints sums, Ints weights, Ints inputs) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(inputs.raw));
#elif HWY_ARCH_X86
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(weights.raw), "x"(inputs.raw));
#else
    if constexpr (kHasDot) {
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
          : "+w"(sums.raw)
          : "w"(weights.raw), "w"(inputs.raw));
    } else {
      const int8x16_t a = vreinterpretq_s8_s32(weights.raw), b = vreinterpretq_s8_s32(inputs.raw);
      const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
      sums.raw = vpadalq_s16(sums.raw, vpaddq_s16(low, vmull_high_s8(a, b)));
    }
#endif
    return sums;
  }

  const std::byte* block;
};

#if HWY_ARCH_X86

#if HWY_TARGET <= HWY_AVX3
#define KVRELAY_INTRINSIC(name) _mm512_##name
#elif HWY_TARGET == HWY_AVX2
#define KVRELAY_INTRINSIC(name) _mm256_##name
#else
#define KVRELAY_INTRINSIC(name) _mm_##name
#endif

// These see a lane as two 16-bit halves.
HWY_INLINE Ints AddHalves(Ints a, Ints b) { return {KVRELAY_INTRINSIC(add_epi16)(a.raw, b.raw)}; }
HWY_INLINE Ints DotHalves(Ints a, Ints b) { return {KVRELAY_INTRINSIC(madd_epi16)(a.raw, b.raw)}; }
HWY_INLINE Ints HighBytes(Ints a) { return {KVRELAY_INTRINSIC(srai_epi16)(a.raw, 8)}; }
HWY_INLINE Ints LowBytes(Ints a) { return HighBytes({KVRELAY_INTRINSIC(slli_epi16)(a.raw, 8)}); }

// int4 without VNNI. A half gathers 16 products of at most 15 * 127, so 16 bits hold it.
struct NibbleDot : ByteInputs<kInt4Offset> {
  HWY_INLINE explicit NibbleDot(const std::byte* weights) : block(weights) {}
  HWY_INLINE Ints Start(int, const Input&) const { return hn::Zero(kInts); }
  HWY_INLINE Ints Weights(int quad, int v) const {
    return LoadQuad<WeightFormat::kInt4>(block, quad, v);
  }
  static HWY_INLINE Ints Step(Ints sums, Ints weights, Ints inputs) {
    return AddHalves(sums, {KVRELAY_INTRINSIC(maddubs_epi16)(weights.raw, inputs.raw)});
  }
  static HWY_INLINE Ints Finish(Ints sums, const Input& input) {
    return hn::Add(DotHalves(sums, hn::Set(kInts, 0x00010001)), hn::Set(kInts, input.correction));
  }

  const std::byte* block;
};

#undef KVRELAY_INTRINSIC

// A quad in 16 bits: its elements 0 and 2, and 1 and 3.
struct WideQuad {
  Ints even;
  Ints odd;
};

// int8 without VNNI, whose products of bytes would saturate: both sides are widened to 16 bits.
struct WideDot {
  using Input = InputBlock<int16_t>;

  // The correction is for WinogradDot.
  static HWY_INLINE void Prepare(const int32_t* integers, Input& input) {
    for (int k = 0; k < kBlockInputs; k += kQuadInputs) {
      input.integers[k] = static_cast<int16_t>(integers[k]);
      input.integers[k + 1] = static_cast<int16_t>(integers[k + 2]);
      input.integers[k + 2] = static_cast<int16_t>(integers[k + 1]);
      input.integers[k + 3] = static_cast<int16_t>(integers[k + 3]);
    }
    int32_t sum = 0;
    for (int k = 0; k < kBlockInputs; k += 2) sum += integers[k] * integers[k + 1];
    input.correction = -sum;
  }

  HWY_INLINE explicit WideDot(const std::byte* weights) : block(weights) {}
  HWY_INLINE Ints Start(int, const Input&) const { return hn::Zero(kInts); }
  HWY_INLINE WideQuad Weights(int quad, int v) const {
    const Ints bytes = LoadQuad<WeightFormat::kInt8>(block, quad, v);
    return {LowBytes(bytes), HighBytes(bytes)};
  }
  static HWY_INLINE WideQuad Inputs(const Input& input, int quad) {
    const int16_t* first = input.integers + quad * kQuadInputs;
    return {SplatWord(first), SplatWord(first + 2)};
  }
  static HWY_INLINE Ints Step(Ints sums, const WideQuad& w, const WideQuad& x) {
    return hn::Add(sums, hn::Add(DotHalves(w.even, x.even), DotHalves(w.odd, x.odd)));
  }
  static HWY_INLINE Ints Finish(Ints sums, const Input&) { return sums; }

  const std::byte* block;
};

// The same for many rows, with half the multiplications, by Winograd's identity:
//   w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
// The last two terms are worked out once for a block of weights, and once for a block of inputs.
struct WinogradDot : WideDot {
  HWY_INLINE explicit WinogradDot(const std::byte* weights) : WideDot(weights) {
    KVRELAY_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      Ints correction = hn::Zero(kInts);
      KVRELAY_UNROLL
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        const WideQuad w = quads[quad][v] = WideDot::Weights(quad, v);
        correction = Pinned(hn::Sub(correction, DotHalves(w.even, w.odd)));
      }
      corrections[v] = correction;
    }
  }

  HWY_INLINE Ints Start(int v, const Input& input) const {
    return hn::Add(corrections[v], hn::Set(kInts, input.correction));
  }
  HWY_INLINE WideQuad Weights(int quad, int v) const { return quads[quad][v]; }
  static HWY_INLINE Ints Step(Ints sums, const WideQuad& w, const WideQuad& x) {
    return hn::Add(sums, DotHalves(AddHalves(w.even, x.odd), AddHalves(w.odd, x.even)));
  }

  WideQuad quads[kBlockQuads][kBlockVectors];
  Ints corrections[kBlockVectors];
};

#endif

// The methods for a few rows and for many, which share their Input.
template <WeightFormat kFormat, bool kHasDot>
struct DotsFor {
  using Few = ByteDot<kFormat, kHasDot>;
  using Many = Few;
};

#if HWY_ARCH_X86
template <>
struct DotsFor<WeightFormat::kInt4, false> {
  using Few = NibbleDot;
  using Many = NibbleDot;
};

template <>
struct DotsFor<WeightFormat::kInt8, false> {
  using Few = WideDot;
  using Many = WinogradDot;
};
#endif

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
