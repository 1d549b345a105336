// The multiply-add and the quantised product for SSSE3, with the bits of the other targets. They
// are slower than the usual ones, so only calibration uses them.
#pragma once

#include <bit>
#include <cmath>

#include "kernels/cpu/simd/quantized_matmul.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// std::fma(), which is very slow without the instruction. A double holds the product exactly, but
// the sum is then rounded twice. That matters only if it lands halfway between two floats.
HWY_INLINE float EmulatedFma(float a, float b, float c) {
  const double sum = double{a} * b + c;
  const bool may_be_halfway = (std::bit_cast<uint64_t>(sum) & 0x1FFFFFFF) == 0x10000000 ||
                              (sum != 0 && std::abs(sum) < 0x1p-126);
  return HWY_UNLIKELY(may_be_halfway) ? std::fma(a, b, c) : static_cast<float>(sum);
}

// In place of NativeFma.
struct ScalarFma {
  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec c) {
    float lanes[3][kLanes];
    Store(a, lanes[0]);
    Store(b, lanes[1]);
    Store(c, lanes[2]);
    for (int i = 0; i < kLanes; ++i)
      lanes[2][i] = EmulatedFma(lanes[0][i], lanes[1][i], lanes[2][i]);
    return Load(lanes[2]);
  }
};

template <class Dot>
struct WithEmulatedFma : Dot {
  HWY_INLINE explicit WithEmulatedFma(const std::byte* weights) : Dot(weights) {}

  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return ScalarFma::MulAdd(a, b, c); }
};

// Calibration has only kPlainInt4 and kPlainInt8.
inline void MultiplyQuantizedWithEmulatedFma(const QuantizedTask& task) {
  if (task.weights.encoding == kPlainInt4) {
    return MultiplyManyRows<WithEmulatedFma<ShortDot<PlainInt4>>>(task);
  }
  MultiplyManyRows<WithEmulatedFma<WinogradDot<PlainInt8>>>(task);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
