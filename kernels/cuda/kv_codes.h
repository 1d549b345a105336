// The one-byte codes of int8 and fp8 KV, eight at a time and without their scale.
#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/e4m3.h"

namespace kvrelay::cuda {

// An element of fp8 KV. One of int8 KV is an int8_t.
enum class Fp8 : uint8_t {};

__device__ inline Eight ValuesOf(const Pack<int8_t, kEight>& codes) {
  return EightOf([&](int i) { return static_cast<float>(codes.at[i]); });
}

template <bool kUsesInstruction = kHasE4m3Instructions>
__device__ Eight ValuesOf(const Pack<Fp8, kEight>& codes) {
  const auto words = BitCast<Pack<uint32_t, kEight / 4>>(codes);
  Eight values;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; i += 2) {
    const uint32_t word = words.at[i / 4];
    uint32_t halves = 0;
    if constexpr (kUsesInstruction) {
      halves = WidenE4m3Pair(static_cast<uint16_t>(word >> 8 * (i % 4)));
    } else {
      // Below its sign, a code's bits are those of an f16 that is 256 times as small, without the
      // highest bit of the exponent. Only E4M3's NaN carries into that bit, and so stays NaN.
      const uint32_t spread = PermuteBytes(word, 0, i % 4 == 0 ? 0x1404 : 0x3424);
      const uint32_t magnitudes = spread >> 1 & 0x3F803F80;
      halves = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    }
    const auto pair = BitCast<Pack<__half, 2>>(halves);
    values.at[i] = static_cast<float>(pair.at[0]);
    values.at[i + 1] = static_cast<float>(pair.at[1]);
  }
  return kUsesInstruction ? values : values * 256;
}

// Both round to nearest even and saturate, as QuantizeKv() does. No value may be NaN.
__device__ inline Pack<int8_t, kEight> Int8CodesOf(const Eight& values) {
  Pack<int8_t, kEight> codes;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) {
    codes.at[i] = static_cast<int8_t>(fminf(fmaxf(rintf(values.at[i]), -127), 127));
  }
  return codes;
}

template <bool kUsesInstruction = kHasE4m3Instructions>
__device__ Pack<Fp8, kEight> Fp8CodesOf(const Eight& values) {
  Pack<uint16_t, kEight / 2> pairs;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; i += 2) {
    if constexpr (kUsesInstruction) {
      pairs.at[i / 2] = RoundPairToE4m3(values.at[i], values.at[i + 1]);
    } else {
      pairs.at[i / 2] = RoundToE4m3(values.at[i]) | RoundToE4m3(values.at[i + 1]) << 8;
    }
  }
  return BitCast<Pack<Fp8, kEight>>(pairs);
}

// Reads no more than `count` codes, and gives zeros for the rest.
__device__ inline Eight LoadCodes(const std::byte* from, DType dtype, int count) {
  uint64_t word = 0;
  if (count >= kEight && IsAlignedFor<uint64_t>(from)) {
    word = Load<uint64_t>(from);
  } else {
    for (int i = 0; i < Min(count, kEight); ++i) word |= static_cast<uint64_t>(from[i]) << 8 * i;
  }
  return dtype == DType::kInt8 ? ValuesOf(BitCast<Pack<int8_t, kEight>>(word))
                               : ValuesOf(BitCast<Pack<Fp8, kEight>>(word));
}

// Writes no more than `count` codes.
__device__ inline void StoreCodes(const Eight& values, std::byte* to, DType dtype, int count) {
  const uint64_t word = dtype == DType::kInt8 ? BitCast<uint64_t>(Int8CodesOf(values))
                                              : BitCast<uint64_t>(Fp8CodesOf(values));
  if (count >= kEight && IsAlignedFor<uint64_t>(to)) return Store(word, to);
  for (int i = 0; i < Min(count, kEight); ++i) to[i] = static_cast<std::byte>(word >> 8 * i);
}

}  // namespace kvrelay::cuda
