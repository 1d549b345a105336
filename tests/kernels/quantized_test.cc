#include "kernels/quantized.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

constexpr WeightFormat kFormats[] = {WeightFormat::kInt8, WeightFormat::kInt4};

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
  for (const WeightFormat format : kFormats) {
    EXPECT_EQ(Quantized(parts, format).bytes, Quantized(values, kCols, format).bytes);
  }
}

TEST(QuantizeTest, ZerosStayZeroAndWhatIsNotFiniteStaysSo) {
  for (const WeightFormat format : kFormats) {
    std::vector<float> values(3 * 32);
    values[32 + 7] = kNan;
    values[64 + 7] = INFINITY;
    const std::vector<float> rounded = Quantized(values, 32, format).Values();
    EXPECT_EQ(rounded[7], 0);
    EXPECT_TRUE(std::isnan(rounded[32 + 7]));
    EXPECT_TRUE(std::isnan(rounded[64 + 7]));
  }
}

using QuantizedProductTest = BackendTest;

// Inputs are small integers with a 127 in each block, so that rounding them changes nothing.
TEST_P(QuantizedProductTest, EqualsAFloat64LoopAtAwkwardSizes) {
  for (const WeightFormat format : kFormats) {
    for (const auto [m, n, k] : {std::array{1, 1, 1},
                                 {1, 149, 64},
                                 {2, 70, 33},
                                 {3, 16, 31},
                                 {15, 17, 100},
                                 {64, 49, 300},
                                 {203, 5, 40},
                                 {9, 20, 2200},
                                 {20, 135, 2200},
                                 {257, 5, 40}}) {
      const Quantized weights(Noise(n * k), k, format);
      const std::vector<float> w = weights.Values(), bias = Noise(n), old = Noise(m * n);
      std::vector<float> x(m * k);
      for (int i = 0; i < m * k; ++i) {
        x[i] =
            std::ldexp(i % k % 32 == 0 ? 127 : Below(255) - 127, -7 - i % k / 32 % 10 - i / k % 3);
      }
      std::vector<double> expected;
      for (int i = 0; i < m * n; ++i) {
        expected.push_back(double{old[i]} + bias[i % n]);
        for (int j = 0; j < k; ++j) expected[i] += double{x[i / n * k + j]} * w[i % n * k + j];
      }
      Grid inputs(m, k, x), out(m, n, old);
      backend_->Run(MatMulOp{inputs.rows(), backend_->PackQuantized(weights.view).get(),
                             VectorOf(bias), WriteMode::kAdd, out.rows()});
      EXPECT_TRUE(Near(out.Values(), expected, is_gpu() && m > 256 ? 0.03 : 1e-5))
          << m << " x " << n << " x " << k;
    }
  }
}

TEST_P(QuantizedProductTest, TheLargestIntegersDoNotSaturate) {
  for (const WeightFormat format : kFormats) {
    // The first output's weights are the lowest integer but for one; the second's, the highest.
    std::vector<float> values(2 * 32, 1);
    std::fill_n(values.begin() + 33, 31, format == WeightFormat::kInt4 ? -7.0F / 8 : -1);
    const Quantized weights(values, 32, format);
    for (const float input : {1.0F, -1.0F}) {
      for (const int m : {1, 9}) {
        Grid inputs(m, 32, std::vector<float>(m * 32, input)), out(m, 2);
        backend_->Run(MatMulOp{inputs.rows(),
                               backend_->PackQuantized(weights.view).get(),
                               {},
                               WriteMode::kOverwrite,
                               out.rows()});
        EXPECT_NEAR(out.row(m - 1)[0], 32 * input, 0.05);
        EXPECT_NEAR(out.row(m - 1)[1], (1 + 31 * values[33]) * input, 0.05);
      }
    }
  }
}

TEST_P(QuantizedProductTest, ARowsBitsDoNotDependOnItsBatchOrTheThreads) {
  constexpr int kRows = 23, kOutputs = 150, kInputs = 200;
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  for (const WeightFormat format : kFormats) {
    const Quantized weights(Noise(kOutputs * kInputs), kInputs, format);
    Grid x(kRows, kInputs, Noise(kRows * kInputs)), together(kRows, kOutputs);
    threaded->Run(MatMulOp{x.rows(),
                           threaded->PackQuantized(weights.view).get(),
                           {},
                           WriteMode::kOverwrite,
                           together.rows()});
    const std::unique_ptr<Matrix> matrix = backend_->PackQuantized(weights.view);
    for (const int size : {1, 2, 5}) {
      Grid apart(kRows, kOutputs);
      for (int row = 0; row < kRows; row += size) {
        const int count = std::min(size, kRows - row);
        backend_->Run(MatMulOp{
            x.rows(row, count), matrix.get(), {}, WriteMode::kOverwrite, apart.rows(row, count)});
      }
      EXPECT_TRUE(Same(apart.Values(), together.Values(), 0.05)) << size;
    }
  }
}

TEST_P(QuantizedProductTest, AnInputThatIsNotFiniteSpoilsItsOwnRowAndNoOther) {
  for (const WeightFormat format : kFormats) {
    const Quantized weights(Noise(40), 40, format);
    Grid x(4, 40, std::vector<float>(4 * 40)), out(4, 1);
    x.row(1)[35] = kNan;
    x.row(2)[3] = -INFINITY;
    x.row(3)[3] = 1e-40F;
    backend_->Run(MatMulOp{x.rows(),
                           backend_->PackQuantized(weights.view).get(),
                           {},
                           WriteMode::kOverwrite,
                           out.rows()});
    EXPECT_EQ(out.row(0)[0], 0);
    EXPECT_FALSE(std::isfinite(out.row(1)[0]));
    EXPECT_FALSE(std::isfinite(out.row(2)[0]));
    EXPECT_NEAR(out.row(3)[0], 0, 1e-30);
  }
}

TEST_P(QuantizedProductTest, EmbeddingsAreTheQuantisedRows) {
  const std::vector<float> values = Noise(20 * 37);
  const Quantized table(values, 37, WeightFormat::kInt8);
  const int32_t ids[] = {19};
  Grid out(1, 37);
  backend_->Run(
      EmbedOp{backend_->PackQuantized(table.view).get(), ids, WriteMode::kOverwrite, out.rows()});
  EXPECT_TRUE(Near(out.Values(), std::vector<double>(values.end() - 37, values.end()), 0.004));
}

KVRELAY_FOR_EACH_BACKEND(QuantizedProductTest);

}  // namespace
}  // namespace kvrelay
