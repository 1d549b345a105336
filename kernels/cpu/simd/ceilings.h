// Loops that do nothing but multiply-add, or nothing but read.
#pragma once

#include <span>

#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// More than latency times pipes on any processor with that many registers.
inline constexpr int kNumChains = kNumRegisters - 4;

// With a factor of a half, every chain settles at one.
inline float SpinMultiplyAdds(int64_t num_rounds, float factor) {
  const Vec operand = Splat(factor);
  Vec chains[kNumChains];
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) chains[i] = Splat(static_cast<float>(i));
  for (int64_t round = 0; round < num_rounds; ++round) {
    KVRELAY_UNROLL
    for (int i = 0; i < kNumChains; ++i) chains[i] = hn::MulAdd(chains[i], operand, operand);
  }
  Vec sum = hn::Zero(kFloats);
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) sum = hn::Add(sum, chains[i]);
  return SumOf(sum);
}

inline uint32_t ReadStreams(std::span<const std::byte> data, int num_streams, int prefetch_bytes) {
  const size_t stream_bytes = data.size() / num_streams;
  auto sum = hn::Zero(kWords);
  for (size_t offset = 0; offset < stream_bytes; offset += kCacheLineBytes) {
    for (size_t at = offset; at < data.size(); at += stream_bytes) {
      const auto* line = reinterpret_cast<const uint32_t*>(data.data() + at);
      if (prefetch_bytes > 0) Prefetch<kCacheLineBytes>(AddressOf(line) + prefetch_bytes);
      KVRELAY_UNROLL
      for (size_t i = 0; i < kCacheLineBytes / sizeof(uint32_t); i += kLanes) {
        sum = hn::Add(sum, hn::LoadU(kWords, line + i));
      }
    }
  }
  return hn::GetLane(hn::SumOfLanes(kWords, sum));
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
