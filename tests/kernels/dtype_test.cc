#include "kernels/dtype.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

namespace kvrelay {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A 16-bit format, as IEEE 754 defines one.
struct Format {
  DType dtype;
  int fraction_bits;

  uint16_t infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  double ValueOf(int bits) const {
    if (bits & 0x8000) return -ValueOf(bits & 0x7FFF);
    if (bits >= infinity()) return bits == infinity() ? kInfinity : std::nan("");
    const int exponent = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    const int unit = -(infinity() >> fraction_bits) / 2 - fraction_bits;
    if (exponent == 0) return std::ldexp(fraction, unit + 1);
    return std::ldexp(fraction + (1 << fraction_bits), unit + exponent);
  }

  uint16_t Narrow(float value) const {
    uint16_t bits = 0;
    Convert(&value, DType::kF32, &bits, dtype, 1);
    return bits;
  }
};

constexpr Format kFormats[] = {{DType::kF16, 10}, {DType::kBF16, 7}};

std::vector<uint16_t> EveryPattern() {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  return patterns;
}

TEST(DTypeTest, NamesParseBackAndOthersDoNot) {
  EXPECT_EQ(NameOf(DType::kF32), "f32");
  EXPECT_EQ(NameOf(DType::kF16), "f16");
  EXPECT_EQ(ParseDType("bf16"), DType::kBF16);
  EXPECT_EQ(ParseDType("int8"), DType::kInt8);
  EXPECT_EQ(ParseDType("fp8"), DType::kFp8);
  EXPECT_EQ(ParseDType("f64"), std::nullopt);
}

TEST(ConvertTest, WidensEveryValueExactly) {
  const std::vector<uint16_t> patterns = EveryPattern();
  std::vector<float> wide(patterns.size());
  for (const Format& format : kFormats) {
    Convert(patterns.data(), format.dtype, wide.data(), DType::kF32, wide.size());
    for (const uint16_t bits : patterns) {
      const double expected = format.ValueOf(bits);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(wide[bits]) : wide[bits] == expected) << bits;
      ASSERT_EQ(std::signbit(wide[bits]), bits >= 0x8000) << bits;
    }
  }
}

TEST(ConvertTest, NarrowsToTheNearestValueAndTiesToEven) {
  for (const Format& format : kFormats) {
    for (int low = 0; low + 1 < format.infinity(); ++low) {
      const auto exact = static_cast<float>(format.ValueOf(low));
      const auto tie = static_cast<float>((format.ValueOf(low) + format.ValueOf(low + 1)) / 2);
      ASSERT_EQ(format.Narrow(exact), low);
      ASSERT_EQ(format.Narrow(std::nextafter(tie, 0.0F)), low);
      ASSERT_EQ(format.Narrow(tie), low + low % 2);
      ASSERT_EQ(format.Narrow(-tie), 0x8000 + low + low % 2);
      ASSERT_EQ(format.Narrow(std::nextafter(tie, kInfinity)), low + 1);
    }
  }
}

TEST(ConvertTest, WhatF16CannotHoldBecomesNanAndNeverItsLargestValue) {
  const Format& f16 = kFormats[0];
  EXPECT_EQ(f16.ValueOf(f16.Narrow(std::nextafter(65520.0F, 0.0F))), 65504);
  for (const float value : {65520.0F, -65520.0F, 1e6F, std::numeric_limits<float>::max()}) {
    EXPECT_TRUE(std::isnan(f16.ValueOf(f16.Narrow(value)))) << value;
  }
}

TEST(ConvertTest, Bf16HoldsEveryFiniteFloatAndBothTypesKeepInfinityAndNan) {
  const Format& bf16 = kFormats[1];
  EXPECT_EQ(bf16.Narrow(std::numeric_limits<float>::max()), bf16.infinity() - 1);
  EXPECT_EQ(bf16.Narrow(std::numeric_limits<float>::lowest()), 0x8000 + bf16.infinity() - 1);
  for (const Format& format : kFormats) {
    EXPECT_EQ(format.Narrow(kInfinity), format.infinity());
    EXPECT_EQ(format.Narrow(-kInfinity), 0x8000 + format.infinity());
    for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(format.ValueOf(format.Narrow(std::bit_cast<float>(nan))))) << nan;
    }
  }
}

TEST(ConvertTest, GoesBetweenSixteenBitTypesAsThroughFloatAtAnyAlignment) {
  const std::vector<uint16_t> patterns = EveryPattern();
  std::vector<char> source(2 * patterns.size() + 1);
  std::vector<char> target(source.size());
  std::memcpy(&source[1], patterns.data(), 2 * patterns.size());
  for (int i = 0; i < 2; ++i) {
    const Format& from = kFormats[i];
    const Format& to = kFormats[1 - i];
    Convert(&source[1], from.dtype, &target[1], to.dtype, patterns.size());
    for (const uint16_t bits : patterns) {
      uint16_t converted = 0;
      std::memcpy(&converted, &target[1 + 2 * bits], 2);
      const auto value = static_cast<float>(from.ValueOf(bits));
      ASSERT_TRUE(std::isnan(value) ? std::isnan(to.ValueOf(converted))
                                    : converted == to.Narrow(value))
          << bits;
    }
  }
}

}  // namespace
}  // namespace kvrelay
