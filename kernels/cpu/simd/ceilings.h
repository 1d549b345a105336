// Loops that do nothing but multiply-add, or nothing but read.
#pragma once

#include <span>

#include "kernels/cpu/simd/block_dots.h"
#include "kernels/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// More than latency times pipes on any processor with that many registers.
inline constexpr int kNumChains = kNumRegisters - 4;

// Every multiply-add in these loops is one times one, so the chains count them. Each chain starts
// from a number of its own, or the compiler would merge them.
template <Term kTerm>
float SpinFloats(int64_t num_rounds) {
  const uint32_t bits = kTerm == Term::kPair ? 0x3F803F80 : 0x3F800000;
  const Vec ones = hn::BitCast(kFloats, Pinned(hn::Set(kInts, bits)));
  Vec chains[kNumChains];
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) chains[i] = Splat(static_cast<float>(i));
  for (int64_t round = 0; round < num_rounds; ++round) {
    KVRELAY_UNROLL
    for (int i = 0; i < kNumChains; ++i) chains[i] = AddTerm<kTerm>(ones, ones, chains[i]);
  }
  Vec sum = hn::Zero(kFloats);
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) sum = hn::Add(sum, chains[i]);
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

template <bool kHasDot>
float SpinBytes(int64_t num_rounds) {
  const Ints ones = Pinned(hn::Set(kInts, 0x01010101));
  Ints chains[kNumChains];
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) chains[i] = hn::Set(kInts, i);
  for (int64_t round = 0; round < num_rounds; ++round) {
    KVRELAY_UNROLL
    for (int i = 0; i < kNumChains; ++i) {
      chains[i] = ByteDot<PlainInt8, kHasDot>::Step(chains[i], ones, ones);
    }
  }
  Vec sum = hn::Zero(kFloats);
  KVRELAY_UNROLL
  for (int i = 0; i < kNumChains; ++i) sum = hn::Add(sum, hn::ConvertTo(kFloats, chains[i]));
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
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
