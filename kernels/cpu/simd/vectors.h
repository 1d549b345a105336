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

// The target's own multiply-add, for code that can also take the one of emulated_fma.h.
struct NativeFma {
  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return hn::MulAdd(a, b, c); }
};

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

HWY_INLINE Vec WidenF16(hn::Vec<hn::Rebind<hwy::float16_t, FloatTag>> narrow) {
  const Vec wide = hn::PromoteTo(kFloats, narrow);
  if constexpr (HWY_TARGET != HWY_SSSE3) return wide;
  // Highway's emulation turns infinities and NaNs into numbers from 65536 up.
  const Vec exponent = hn::BitCast(kFloats, hn::Set(kWords, 0x7F800000));
  return hn::Or(wide, hn::IfThenElseZero(hn::Gt(hn::Abs(wide), Splat(65504)), exponent));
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
    return WidenF16(hn::LoadU(hn::Rebind<hwy::float16_t, FloatTag>(),
                              reinterpret_cast<const hwy::float16_t*>(source)));
  }
}

// The values are those of __builtin_prefetch().
enum class CacheLevel { kFirst = 3, kSecond = 2 };

// Asks for the cache lines of kBytes bytes. A prefetch may point anywhere, so it takes an integer.
template <int kBytes, CacheLevel kLevel = CacheLevel::kFirst>
HWY_INLINE void Prefetch(uintptr_t address) {
  KVRELAY_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0,
                       static_cast<int>(kLevel));
  }
}

HWY_INLINE uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// For a loop that reads a row of activations, which a large batch has pushed out of the core's
// caches.
HWY_INLINE void PrefetchAhead(const float* element) {
  constexpr int kDistanceBytes = 2048;
  Prefetch<1>(AddressOf(element) + kDistanceBytes);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
