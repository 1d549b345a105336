// The 8-bit float E4M3, which PyTorch calls float8_e4m3fn: a sign, four bits of exponent with a
// bias of 7, and three bits of fraction. It has no infinities. Its largest value is 448, and the
// one magnitude above that, 0x7F, is NaN.
//
// The host and the GPUs that have no instruction for it share these functions.
#pragma once

#include <bit>
#include <cstdint>

namespace kvrelay {

// Rounds to nearest even, and saturates at 448. `value` must not be NaN.
constexpr uint8_t RoundToE4m3(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  constexpr auto kLargest = std::bit_cast<uint32_t>(448.0F);
  const uint32_t magnitude = (bits & 0x7FFFFFFF) < kLargest ? bits & 0x7FFFFFFF : kLargest;
  // Adding a power of two that is 2^20 times as large leaves four significant bits, rounded, at the
  // bottom of the sum. Subnormals have the same spacing as the least exponent.
  constexpr uint32_t kLeastExponent = 127 - 6;
  const uint32_t exponent = magnitude >> 23 > kLeastExponent ? magnitude >> 23 : kLeastExponent;
  const uint32_t power = (exponent + 20) << 23;
  const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(power);
  const uint32_t significand = std::bit_cast<uint32_t>(sum) - power;
  // A normal significand has a leading one, which adds 1 to the exponent's field.
  return static_cast<uint8_t>((bits >> 24 & 0x80) + ((exponent - kLeastExponent) << 3) +
                              significand);
}

constexpr float E4m3Value(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const uint32_t normal = magnitude == 0x7F ? 0x7FC00000 : (magnitude << 20) + ((127 - 7) << 23);
  return std::bit_cast<float>((code & 0x80U) << 24 | (magnitude < 8 ? subnormal : normal));
}

}  // namespace kvrelay
