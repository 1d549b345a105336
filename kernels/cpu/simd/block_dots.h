// Ways to multiply a block of quantised weights by a block of rounded inputs. A lane is one output.
// Those for integer levels all give the exact sum, so the choice between them cannot change a bit.
//
// Each method is a class that is built on the codes of one block, and has:
//   Kind                              the BlockKind of the weights
//   Input, Prepare(integers, input)   the form in which it wants the inputs
//   kSteps                            the steps of a block, each of which is usually a quad
//   kRunSteps                         how many of them one partial sum can hold
//   Weights(step, v), Inputs(input, step), Step(partial, weights, inputs)
//   Start(group, v, input)            the total of vector v before a group's first step
//   BeginRun(total), EndRun(total, partial)
//   Finish(total, group, input)       a group's total, as floats
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/superblocks.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

template <class Kind, class Element>
struct InputBlock {
  static constexpr int kGroupInputs = kBlockInputs / Kind::kGroups;

  float& scale() { return floats[0]; }
  float scale() const { return floats[0]; }
  // The sum of a group's rounded inputs, which its min multiplies. Only a kind with offsets has it.
  float& sum(int group) { return floats[1 + group]; }
  float sum(int group) const { return floats[1 + group]; }

  Element elements[kBlockInputs];
  float floats[1 + Kind::kHasOffsets * Kind::kGroups];
  int32_t corrections[Kind::kGroups];  // They cancel what the method adds to each group's total.
};

template <int kCount>
HWY_INLINE int32_t SumOf(const int32_t* integers) {
  int32_t sum = 0;
  for (int k = 0; k < kCount; ++k) sum += integers[k];
  return sum;
}

// Keeps the compiler from regrouping a chain of additions, which makes it spill.
template <class Vector>
HWY_INLINE Vector Pinned(Vector v) {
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

// The defaults of a method: its steps are quads, and add straight to the total.
template <class OwnKind>
struct DotBase {
  using Kind = OwnKind;
  static constexpr int kSteps = kBlockQuads, kRunSteps = kSteps / Kind::kGroups;

  template <class Total>
  static HWY_INLINE Total BeginRun(Total total) {
    return total;
  }
  template <class Total>
  static HWY_INLINE Total EndRun(Total /*total*/, Total partial) {
    return partial;
  }
  template <class Input>
  static HWY_INLINE Vec Finish(Ints total, int /*group*/, const Input& /*input*/) {
    return hn::ConvertTo(kFloats, total);
  }

  const std::byte* codes;
};

// For weights that are multiplied as bytes, kBias above their levels.
template <class Kind, int kBias>
struct ByteInputs : DotBase<Kind> {
  using Input = InputBlock<Kind, int8_t>;

  static HWY_INLINE void Prepare(const int32_t* integers, Input& input) {
    for (int k = 0; k < kBlockInputs; ++k) input.elements[k] = static_cast<int8_t>(integers[k]);
    for (int group = 0; group < Kind::kGroups; ++group) {
      input.corrections[group] =
          -kBias * SumOf<Input::kGroupInputs>(integers + group * Input::kGroupInputs);
    }
  }

  static HWY_INLINE Ints Inputs(const Input& input, int quad) {
    return SplatWord(input.elements + quad * kQuadInputs);
  }
  static HWY_INLINE Ints Start(int group, int /*v*/, const Input& input) {
    return hn::Set(kInts, kBias == 0 ? 0 : input.corrections[group]);
  }
};

// Four products of bytes in a lane. On x86 that is VNNI, whose weights must be unsigned. The
// instructions are written as assembly so that the code around them needs no more than its target.
template <class Kind, bool kHasDot>
struct ByteDot : ByteInputs<Kind, Kind::kIsSigned ? HWY_ARCH_X86 * 128 : Kind::kBias> {
  HWY_INLINE explicit ByteDot(const std::byte* block) { this->codes = block; }

  HWY_INLINE Ints Weights(int quad, int v) const {
    const Ints bytes = LoadQuad<Kind>(this->codes, quad, v);
    if constexpr (!Kind::kIsSigned || !HWY_ARCH_X86) return bytes;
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
};

// FP8's levels are no small integers, so they are multiplied as floats, an input at a time. Each
// product is exact, so a target without a fused multiply-add gets the same total.
template <class Kind>
struct FloatDot : DotBase<Kind> {
  using Input = InputBlock<Kind, float>;
  static constexpr int kSteps = kBlockInputs, kRunSteps = kSteps;

  // A code's bits, read as the leading ones of an f16, give its level over this.
  static constexpr float kLevelDivisor = 256;

  static HWY_INLINE void Prepare(const int32_t* integers, Input& input) {
    for (int k = 0; k < kBlockInputs; ++k) {
      input.elements[k] = static_cast<float>(integers[k]) * kLevelDivisor;
    }
  }

  HWY_INLINE explicit FloatDot(const std::byte* block) { this->codes = block; }
  HWY_INLINE Vec Weights(int step, int v) const {
    const hn::Rebind<int16_t, FloatTag> halves;
    const auto* bytes = reinterpret_cast<const int8_t*>(this->codes) + step * kBlockOutputs;
    const auto wide =
        hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, FloatTag>(), bytes + v * kLanes));
    // The sign is now in the two highest bits, of which the second belongs to the exponent.
    const auto bits = hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(wide));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits));
  }
  static HWY_INLINE Vec Inputs(const Input& input, int step) { return Splat(input.elements[step]); }
  static HWY_INLINE Vec Start(int, int, const Input&) { return hn::Zero(kFloats); }
  static HWY_INLINE Vec Step(Vec sums, Vec weights, Vec inputs) {
    return hn::MulAdd(weights, inputs, sums);
  }
  static HWY_INLINE Vec Finish(Vec total, int, const Input&) { return total; }
};

// Any method, with the weights of kPanels blocks unpacked once for many rows.
template <class Dot, int kPanels = 1>
struct Unpacked : Dot {
  HWY_INLINE explicit Unpacked(const std::byte* first, const std::byte* second = nullptr)
      : Dot(first) {
    KVRELAY_UNROLL
    for (int step = 0; step < Dot::kSteps; ++step) {
      KVRELAY_UNROLL
      for (int v = 0; v < kPanels * kBlockVectors; ++v) {
        const Dot dot(v < kBlockVectors ? first : second);
        weights[step][v] = Pinned(dot.Weights(step, v % kBlockVectors));
      }
    }
  }
  HWY_INLINE auto Weights(int step, int v) const { return weights[step][v]; }

  decltype(Dot(nullptr).Weights(0, 0)) weights[Dot::kSteps][kPanels * kBlockVectors];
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

// Small levels without VNNI. Each step adds two products to a half, for as long as 16 bits hold it.
template <class Kind>
struct ShortDot : ByteInputs<Kind, Kind::kBias> {
  using Base = ByteInputs<Kind, Kind::kBias>;
  using Input = typename Base::Input;
  static constexpr int kRunSteps = std::min<int>(
      Base::kRunSteps,
      std::bit_floor(static_cast<unsigned>(INT16_MAX / (2 * 127 * Kind::kLargestByte))));

  HWY_INLINE explicit ShortDot(const std::byte* block) { this->codes = block; }
  HWY_INLINE Ints Weights(int quad, int v) const { return LoadQuad<Kind>(this->codes, quad, v); }
  static HWY_INLINE Ints Start(int, int, const Input&) { return hn::Zero(kInts); }
  static HWY_INLINE Ints BeginRun(Ints) { return hn::Zero(kInts); }
  static HWY_INLINE Ints Step(Ints partial, Ints weights, Ints inputs) {
    return AddHalves(partial, {KVRELAY_INTRINSIC(maddubs_epi16)(weights.raw, inputs.raw)});
  }
  static HWY_INLINE Ints EndRun(Ints total, Ints partial) {
    return hn::Add(total, DotHalves(partial, hn::Set(kInts, 0x00010001)));
  }
  // The correction comes last, so that it takes no register during a run.
  static HWY_INLINE Vec Finish(Ints total, int group, const Input& input) {
    return hn::ConvertTo(kFloats, hn::Add(total, Base::Start(group, 0, input)));
  }
};

#undef KVRELAY_INTRINSIC

// A quad in 16 bits: its elements 0 and 2, and 1 and 3.
struct WideQuad {
  Ints even;
  Ints odd;
};

// Signed bytes without VNNI, whose products would saturate: both sides are widened to 16 bits.
template <class Kind>
struct WideDot : DotBase<Kind> {
  using Input = InputBlock<Kind, int16_t>;

  // The correction is for WinogradDot.
  static HWY_INLINE void Prepare(const int32_t* integers, Input& input) {
    for (int k = 0; k < kBlockInputs; k += kQuadInputs) {
      input.elements[k] = static_cast<int16_t>(integers[k]);
      input.elements[k + 1] = static_cast<int16_t>(integers[k + 2]);
      input.elements[k + 2] = static_cast<int16_t>(integers[k + 1]);
      input.elements[k + 3] = static_cast<int16_t>(integers[k + 3]);
    }
    int32_t sum = 0;
    for (int k = 0; k < kBlockInputs; k += 2) sum += integers[k] * integers[k + 1];
    input.corrections[0] = -sum;
  }

  HWY_INLINE explicit WideDot(const std::byte* block) { this->codes = block; }
  static HWY_INLINE Ints Start(int, int, const Input&) { return hn::Zero(kInts); }
  HWY_INLINE WideQuad Weights(int quad, int v) const {
    const Ints bytes = LoadQuad<Kind>(this->codes, quad, v);
    return {LowBytes(bytes), HighBytes(bytes)};
  }
  static HWY_INLINE WideQuad Inputs(const Input& input, int quad) {
    const int16_t* first = input.elements + quad * kQuadInputs;
    return {SplatWord(first), SplatWord(first + 2)};
  }
  static HWY_INLINE Ints Step(Ints sums, const WideQuad& w, const WideQuad& x) {
    return hn::Add(sums, hn::Add(DotHalves(w.even, x.even), DotHalves(w.odd, x.odd)));
  }
};

// The same for many rows, with half the multiplications, by Winograd's identity:
//   w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
// The last two terms are worked out once for a block of weights, and once for a block of inputs.
template <class Kind>
struct WinogradDot : WideDot<Kind> {
  HWY_INLINE explicit WinogradDot(const std::byte* block) : WideDot<Kind>(block) {
    KVRELAY_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      Ints correction = hn::Zero(kInts);
      KVRELAY_UNROLL
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        const WideQuad w = quads[quad][v] = WideDot<Kind>::Weights(quad, v);
        correction = Pinned(hn::Sub(correction, DotHalves(w.even, w.odd)));
      }
      corrections[v] = correction;
    }
  }

  HWY_INLINE Ints Start(int, int v, const InputBlock<Kind, int16_t>& input) const {
    return hn::Add(corrections[v], hn::Set(kInts, input.corrections[0]));
  }
  HWY_INLINE WideQuad Weights(int quad, int v) const { return quads[quad][v]; }
  static HWY_INLINE Ints Step(Ints sums, const WideQuad& w, const WideQuad& x) {
    return hn::Add(sums, DotHalves(AddHalves(w.even, x.odd), AddHalves(w.odd, x.even)));
  }

  WideQuad quads[kBlockQuads][kBlockVectors];
  Ints corrections[kBlockVectors];
};

#endif

// Codes that take more than a shift and a mask to unpack are worth keeping for many rows.
template <class Dot>
using UnpackedIfCostly =
    std::conditional_t<Dot::Kind::kHasTable || Dot::Kind::kPlanes.high_bits != 0, Unpacked<Dot>,
                       Dot>;

// The methods for a few rows and for many, which share their Input.
template <class Kind, bool kHasDot>
struct DotsFor {
  using Few = ByteDot<Kind, kHasDot>;
  using Many = UnpackedIfCostly<Few>;
};

template <bool kHasDot>
struct DotsFor<BlockKind<Codes::kFp8>, kHasDot> {
  using Few = FloatDot<BlockKind<Codes::kFp8>>;
  using Many = Unpacked<Few>;
};

#if HWY_ARCH_X86
template <class Kind>
requires(Kind::kIsSigned) struct DotsFor<Kind, false> {
  using Few = WideDot<Kind>;
  using Many = WinogradDot<Kind>;
};

template <class Kind>
requires(!Kind::kIsSigned && Kind::kCodes != Codes::kFp8) struct DotsFor<Kind, false> {
  using Few = ShortDot<Kind>;
  using Many = UnpackedIfCostly<Few>;
};
#endif

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
