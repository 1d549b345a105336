#include "kernels/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "kernels/e4m3.h"
#include "kernels/f16_range.h"

namespace kvrelay {
namespace {

// Each format maps its bits to and from those of a float, by selects that the compiler vectorises.

constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7F800000;

// Drops the low `kShift` bits, rounding to nearest even.
template <int kShift>
uint32_t RoundOff(uint32_t bits) {
  return (bits + (1U << (kShift - 1)) - 1 + ((bits >> kShift) & 1)) >> kShift;
}

uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0U - condition;
  return (yes & mask) | (no & ~mask);
}

struct F32 {
  using Bits = uint32_t;
  static uint32_t Widen(uint32_t bits) { return bits; }
  static uint32_t Narrow(uint32_t bits) { return bits; }
};

struct BF16 {
  using Bits = uint16_t;
  static uint32_t Widen(uint32_t bits) { return bits << 16; }
  static uint32_t Narrow(uint32_t bits) {
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t finite = RoundOff<16>(std::min(magnitude, 0x7F7F0000U));
    const uint32_t special = (magnitude >> 16) | Select(magnitude > kInfinity, 0x40, 0);
    return ((bits & kSign) >> 16) | Select(magnitude < kInfinity, finite, special);
  }
};

struct F16 {
  using Bits = uint16_t;
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  // Floats just above a half are 2^-24 apart, like the subnormals of f16.
  static constexpr uint32_t kHalf = std::bit_cast<uint32_t>(0.5F);

  static uint32_t Widen(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7FFF;
    const auto subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(kHalf + magnitude) - 0.5F);
    const uint32_t normal = (magnitude << 13) + kBiasGap + Select(magnitude >= 0x7C00, kBiasGap, 0);
    return ((bits & 0x8000) << 16) | Select(magnitude < 0x400, subnormal, normal);
  }
  static uint32_t Narrow(uint32_t bits) {
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - kHalf;
    const uint32_t finite = Select(magnitude < std::bit_cast<uint32_t>(0x1p-14F), subnormal,
                                   RoundOff<13>(magnitude - kBiasGap));
    const uint32_t special = Select(magnitude == kInfinity, 0x7C00, 0x7E00);
    const bool fits = magnitude < std::bit_cast<uint32_t>(kF16Overflow);
    return ((bits & kSign) >> 16) | Select(fits, finite, special);
  }
};

template <class From, class To>
void ConvertAll(const char* source, char* target, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    typename From::Bits in;
    std::memcpy(&in, source + i * sizeof(in), sizeof(in));
    const auto out = static_cast<typename To::Bits>(To::Narrow(From::Widen(in)));
    std::memcpy(target + i * sizeof(out), &out, sizeof(out));
  }
}

template <class From>
void ConvertFrom(const char* source, char* target, DType to, size_t count) {
  switch (to) {
    case DType::kF32:
      return ConvertAll<From, F32>(source, target, count);
    case DType::kF16:
      return ConvertAll<From, F16>(source, target, count);
    case DType::kBF16:
      return ConvertAll<From, BF16>(source, target, count);
    case DType::kInt8:
    case DType::kFp8:
      std::abort();
  }
}

uint8_t RoundToInt8(float value) {
  // Adding this rounds to an integer, and leaves it in the lowest bits.
  constexpr float kMagic = 0x1.8p23F;
  const int32_t rounded = std::bit_cast<int32_t>(value + kMagic) - std::bit_cast<int32_t>(kMagic);
  return static_cast<uint8_t>(std::clamp(rounded, -127, 127));
}

}  // namespace

std::string_view NameOf(DType dtype) {
  if (dtype == DType::kF32) return "f32";
  if (dtype == DType::kInt8) return "int8";
  if (dtype == DType::kFp8) return "fp8";
  return dtype == DType::kF16 ? "f16" : "bf16";
}

std::optional<DType> ParseDType(std::string_view name) {
  for (const DType dtype : kAllDTypes) {
    if (name == NameOf(dtype)) return dtype;
  }
  return std::nullopt;
}

void Convert(const void* source, DType from, void* target, DType to, size_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(target, source, count * SizeOf(from));
    return;
  }
  const auto* in = static_cast<const char*>(source);
  auto* out = static_cast<char*>(target);
  switch (from) {
    case DType::kF32:
      return ConvertFrom<F32>(in, out, to, count);
    case DType::kF16:
      return ConvertFrom<F16>(in, out, to, count);
    case DType::kBF16:
      return ConvertFrom<BF16>(in, out, to, count);
    case DType::kInt8:
    case DType::kFp8:
      std::abort();
  }
}

float KvScaleOf(std::span<const float> values, DType dtype, float so_far) {
  // Magnitudes order as their bits do, with NaN on top.
  uint32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<uint32_t>(value) & ~kSign);
  if (largest >= kInfinity || std::isnan(so_far)) return std::numeric_limits<float>::quiet_NaN();
  return std::clamp(std::bit_cast<float>(largest) / LargestCode(dtype), so_far,
                    LargestScale(dtype));
}

void QuantizeKv(std::span<const float> values, float scale, DType dtype, std::byte* codes) {
  // Both roundings saturate, because a subnormal scale is so coarse that a quotient can pass the
  // largest code.
  if (scale == 0 || std::isnan(scale)) {
    std::fill_n(codes, values.size(), std::byte{0});
  } else if (dtype == DType::kInt8) {
    for (size_t i = 0; i < values.size(); ++i) codes[i] = std::byte{RoundToInt8(values[i] / scale)};
  } else {
    for (size_t i = 0; i < values.size(); ++i) codes[i] = std::byte{RoundToE4m3(values[i] / scale)};
  }
}

void DequantizeKv(std::span<const std::byte> codes, float scale, DType dtype, float* values) {
  if (dtype == DType::kInt8) {
    for (size_t i = 0; i < codes.size(); ++i) {
      values[i] = static_cast<float>(std::to_integer<int8_t>(codes[i])) * scale;
    }
  } else {
    for (size_t i = 0; i < codes.size(); ++i) {
      values[i] = E4m3Value(std::to_integer<uint8_t>(codes[i])) * scale;
    }
  }
}

}  // namespace kvrelay
