#include "kernels/quantize.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

constexpr WeightFormat kWeightFormats[] = {WeightFormat::kInt8, WeightFormat::kInt4};

class Quantized {
 public:
  Quantized(std::span<const HostMatrix> parts, WeightFormat format)
      : view(QuantizedShape(parts, format)), bytes(view.size_bytes()) {
    Quantize(parts, format, bytes.data());
    view.data = bytes.data();
  }
  Quantized(std::span<const float> values, int num_cols, WeightFormat format)
      : Quantized(
            {{{values.data(), DType::kF32, static_cast<int>(values.size()) / num_cols, num_cols}}},
            format) {}

  std::vector<float> Values() const {
    std::vector<float> values(view.num_rows * view.num_cols);
    for (int row = 0; row < view.num_rows; ++row) {
      view.ReadRow(row, /*add=*/false, &values[row * view.num_cols]);
    }
    return values;
  }

  QuantizedMatrix view;
  std::vector<std::byte> bytes;
};

std::vector<float> Gaussian(int count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.1F);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

double SquaredError(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - b[i], 2);
  return sum;
}

// Cached weights and fingerprints trust the version: when these change, it must too.
TEST(QuantizeTest, GivesTheBytesOfItsVersion) {
  std::minstd_rand random(1);
  std::vector<float> values(37 * 80);
  for (float& value : values) value = (static_cast<int>(random() % 2001) - 1000) / 4096.0F;
  const auto digest = [&](WeightFormat format) {
    uint64_t hash = 0;
    for (const std::byte byte : Quantized(values, 80, format).bytes) {
      hash = hash * 1000003 + static_cast<uint8_t>(byte);
    }
    return hash;
  };
  EXPECT_EQ(kQuantizerVersion, 1);
  EXPECT_EQ(digest(WeightFormat::kInt8), 17886060421617081787U);
  EXPECT_EQ(digest(WeightFormat::kInt4), 3412699019501582328U);
}

TEST(QuantizeTest, Int8IsWithinHalfAStepOfEachWeight) {
  const std::vector<float> values = Gaussian(37 * 64);
  const std::vector<float> rounded = Quantized(values, 64, WeightFormat::kInt8).Values();
  for (size_t i = 0; i < values.size(); ++i) {
    float largest = 0;
    for (size_t k = i / 32 * 32; k < i / 32 * 32 + 32; ++k) {
      largest = std::max(largest, std::abs(values[k]));
    }
    ASSERT_LE(std::abs(rounded[i] - values[i]), 0.501 * largest / 127) << i;
  }
}

TEST(QuantizeTest, Int4BeatsPlainRoundingInFourAndAHalfBitsAWeight) {
  const std::vector<float> values = Gaussian(64 * 256);
  std::vector<float> plain = values;
  for (auto block = plain.begin(); block != plain.end(); block += 32) {
    const float step =
        *std::ranges::max_element(block, block + 32, {}, [](float w) { return std::abs(w); }) / -8;
    std::for_each_n(block, 32, [&](float& w) { w = std::min(7.0F, std::round(w / step)) * step; });
  }
  const Quantized quantized(values, 256, WeightFormat::kInt4);
  EXPECT_EQ(quantized.bytes.size() * 8, values.size() * 4.5);
  EXPECT_LT(SquaredError(quantized.Values(), values), 0.95 * SquaredError(plain, values));
}

TEST(QuantizeTest, StackedTransposedAndNarrowPartsGiveTheSameBytes) {
  constexpr int kRows = 21, kFirstRows = 5, kCols = 45;
  const std::vector<float> values = Rounded(Gaussian(kRows * kCols), DType::kBF16);
  std::vector<float> rest;
  for (int col = 0; col < kCols; ++col) {
    for (int row = kFirstRows; row < kRows; ++row) rest.push_back(values[row * kCols + col]);
  }
  const std::vector<std::byte> narrow = Encode(rest, DType::kBF16);
  const HostMatrix parts[] = {{values.data(), DType::kF32, kFirstRows, kCols},
                              {narrow.data(), DType::kBF16, kRows - kFirstRows, kCols, true}};
  for (const WeightFormat format : kWeightFormats) {
    EXPECT_EQ(Quantized(parts, format).bytes, Quantized(values, kCols, format).bytes);
  }
}

TEST(QuantizeTest, ZerosStayZeroAndWhatIsNotFiniteStaysSo) {
  for (const WeightFormat format : kWeightFormats) {
    std::vector<float> values(3 * 32);
    values[32 + 7] = kNan;
    values[64 + 7] = INFINITY;
    const std::vector<float> rounded = Quantized(values, 32, format).Values();
    EXPECT_EQ(rounded[7], 0);
    EXPECT_TRUE(std::isnan(rounded[32 + 7]));
    EXPECT_TRUE(std::isnan(rounded[64 + 7]));
  }
}

}  // namespace
}  // namespace kvrelay
