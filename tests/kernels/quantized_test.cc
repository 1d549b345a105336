// Products and embeddings with quantised weights, in every encoding. That ReadRow() gives the
// weights which each format's makers meant is tested with their files, in tests/common/model.
#include "kernels/quantized.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference/noise_weights.h"
#include "kernels/stacked_matrix.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

std::vector<NamedEncoding> AllEncodings() {
  std::vector<NamedEncoding> all = {{"int8", kPlainInt8}, {"int4", kPlainInt4}};
  all.insert(all.end(), std::begin(kExampleEncodings), std::end(kExampleEncodings));
  return all;
}

bool IsPlain(const BlockEncoding& encoding) {
  return encoding == kPlainInt8 || encoding == kPlainInt4;
}

std::vector<float> ValuesOf(const QuantizedMatrix& weights) {
  std::vector<float> values(weights.num_rows * weights.num_cols);
  for (int row = 0; row < weights.num_rows; ++row) {
    weights.ReadRow(row, /*add=*/false, &values[row * weights.num_cols]);
  }
  return values;
}

class QuantizedProductTest : public BackendTest {
 protected:
  // Inputs are small integers with a 127 in each block, so that rounding them changes nothing.
  std::vector<float> ExactInputs(int num_rows, const QuantizedMatrix& weights) {
    const int k = weights.num_cols;
    std::vector<float> x(num_rows * k);
    for (int i = 0; i < num_rows * k; ++i) {
      x[i / k * k + weights.InputOf(i % k)] =
          std::ldexp(i % k % 32 == 0 ? 127 : Below(255) - 127, -7 - i % k / 32 % 10 - i / k % 3);
    }
    return x;
  }

  // The same for a GPU that rounds them to FP8: each row has a 448, and levels of E4M3.
  std::vector<float> Fp8Inputs(int num_rows, int k) {
    std::vector<float> x(num_rows * k);
    for (int i = 0; i < num_rows * k; ++i) {
      const int code = i % k == 0 ? 126 : Below(127) + 128 * Below(2);
      x[i] = std::ldexp(Fp8Level(code), -9 - i / k % 3);
    }
    return x;
  }

  void ExpectProduct(int m, const QuantizedMatrix& weights) {
    const int n = weights.num_rows, k = weights.num_cols;
    // A GPU rounds the weights to bf16, unless they are plain and the rows are few.
    const bool is_rounded = is_gpu() && (m > 64 || !IsPlain(weights.encoding));
    const std::vector<float> w =
        Rounded(ValuesOf(weights), is_rounded ? DType::kBF16 : DType::kF32);
    // With a scale for each row, some GPUs instead multiply exact weights on FP8 tensor cores.
    const bool may_use_fp8 = is_gpu() && weights.encoding.codes == Codes::kFp8 && m > 16 &&
                             weights.num_blocks() <= weights.encoding.superblock_size;
    const std::vector<float> bias = Noise(n), old = Noise(m * n);
    const std::vector<float> x = may_use_fp8 ? Fp8Inputs(m, k) : ExactInputs(m, weights);
    std::vector<double> expected;
    for (int i = 0; i < m * n; ++i) {
      expected.push_back(double{old[i]} + bias[i % n]);
      for (int j = 0; j < k; ++j) expected[i] += double{x[i / n * k + j]} * w[i % n * k + j];
    }
    Grid inputs(m, k, x), out(m, n, old);
    backend_->Run(MatMulOp{inputs.rows(), backend_->PackQuantized(weights).get(), VectorOf(bias),
                           WriteMode::kAdd, out.rows()});
    EXPECT_TRUE(Near(out.Values(), expected, may_use_fp8 ? 3e-3 : 2e-5))
        << m << " x " << n << " x " << k;
  }

  void Multiply(Rows x, const QuantizedMatrix& weights, Rows out) {
    backend_->Run(
        MatMulOp{x, backend_->PackQuantized(weights).get(), {}, WriteMode::kOverwrite, out});
  }
};

TEST_P(QuantizedProductTest, EqualsAFloat64LoopAtAwkwardSizes) {
  for (const auto& [name, encoding] : AllEncodings()) {
    SCOPED_TRACE(name);
    std::vector<std::array<int, 3>> sizes = {{1, 1, 1},    {1, 149, 64},  {2, 70, 290}, {3, 16, 31},
                                             {9, 20, 600}, {20, 49, 300}, {257, 5, 40}};
    if (IsPlain(encoding)) {
      sizes.insert(sizes.end(), {{15, 17, 100}, {64, 49, 300}, {203, 5, 40}, {20, 135, 2200}});
    }
    for (const auto [m, n, k] : sizes) ExpectProduct(m, NoiseWeights(encoding, n, k).view());
  }
}

TEST_P(QuantizedProductTest, ColumnsMayBeStoredInAnyOrder) {
  for (const int m : {1, 5, 20, 257}) {
    ExpectProduct(m, NoiseWeights(kPlainInt4, 21, 100, /*shuffles_inputs=*/true).view());
  }
}

TEST_P(QuantizedProductTest, TheLargestLevelsDoNotSaturate) {
  for (const auto& [name, encoding] : AllEncodings()) {
    // Each output has one code throughout, so between them they have the extremes of any table.
    const int num_codes = 1 << PlanesOf(encoding.codes).bits();
    QuantizedMatrix weights{encoding, num_codes, kBlockInputs};
    std::vector<std::byte> bytes(weights.size_bytes());
    weights.data = bytes.data();
    constexpr uint32_t kOnes[] = {0x3C00, 0x3F80, 0x3F800000, 128};  // By ScaleType.
    QuantizedRow row(encoding, kBlockInputs);
    row.scales[0] = kOnes[static_cast<int>(encoding.scale_type)];
    std::ranges::fill(row.factors, encoding.factor_bias() + 1);
    for (int code = 0; code < num_codes; ++code) {
      std::ranges::fill(row.codes, code);
      if (row.IsFinite()) row.PackInto(bytes.data(), code);
    }
    const std::vector<float> w = ValuesOf(weights);
    for (const auto& [m, input] : {std::pair(1, 127.0F), {1, -127.0F}, {9, 127.0F}, {9, -127.0F}}) {
      Grid inputs(m, kBlockInputs, std::vector<float>(m * kBlockInputs, input)), out(m, num_codes);
      Multiply(inputs.rows(), weights, out.rows());
      for (int code = 0; code < num_codes; ++code) {
        ASSERT_EQ(out.row(m - 1)[code], kBlockInputs * input * w[code * kBlockInputs])
            << name << " " << code;
      }
    }
  }
}

TEST_P(QuantizedProductTest, ARowsBitsDoNotDependOnItsBatchOrTheThreads) {
  constexpr int kRows = 23, kInputs = 300;
  const int num_outputs = is_gpu() ? 20 : 150;
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  for (const auto& [name, encoding] : AllEncodings()) {
    const NoiseWeights weights(encoding, num_outputs, kInputs);
    Grid x(kRows, kInputs, Noise(kRows * kInputs)), together(kRows, num_outputs);
    threaded->Run(MatMulOp{.x = x.rows(),
                           .weights = threaded->PackQuantized(weights.view()).get(),
                           .out = together.rows()});
    for (const int size : {1, 2, 5}) {
      Grid apart(kRows, num_outputs);
      for (int row = 0; row < kRows; row += size) {
        const int count = std::min(size, kRows - row);
        Multiply(x.rows(row, count), weights.view(), apart.rows(row, count));
      }
      EXPECT_TRUE(Same(apart.Values(), together.Values(), 1e-4)) << name << " " << size;
    }
  }
}

TEST_P(QuantizedProductTest, AnInputThatIsNotFiniteSpoilsItsOwnRowAndNoOther) {
  for (const auto& [name, encoding] : AllEncodings()) {
    SCOPED_TRACE(name);
    Grid x(4, 40, std::vector<float>(4 * 40)), out(4, 1);
    x.row(1)[35] = kNan;
    x.row(2)[3] = -INFINITY;
    x.row(3)[3] = 1e-40F;
    Multiply(x.rows(), NoiseWeights(encoding, 1, 40).view(), out.rows());
    EXPECT_EQ(out.row(0)[0], 0);
    EXPECT_FALSE(std::isfinite(out.row(1)[0]));
    EXPECT_FALSE(std::isfinite(out.row(2)[0]));
    EXPECT_NEAR(out.row(3)[0], 0, 1e-30);
  }
}

TEST_P(QuantizedProductTest, EmbeddingsAreExactlyTheDecodedRows) {
  constexpr int kCols = 293;
  for (const auto& [name, encoding] : AllEncodings()) {
    const NoiseWeights table(encoding, 20, kCols, /*shuffles_inputs=*/encoding == kPlainInt4);
    const std::vector<float> values = ValuesOf(table.view());
    const int32_t ids[] = {19};
    Grid out(1, kCols);
    backend_->Run(EmbedOp{backend_->PackQuantized(table.view()).get(), ids, WriteMode::kOverwrite,
                          out.rows()});
    EXPECT_EQ(out.Values(), std::vector(values.end() - kCols, values.end())) << name;
  }
}

TEST_P(QuantizedProductTest, AStackGivesTheOutputsOfItsPartsSideBySide) {
  constexpr int kRows = 5, kInputs = 64, kFirst = 19, kSecond = 7;
  const NoiseWeights first(kExampleEncodings[0].encoding, kFirst, kInputs);
  const std::vector<float> second = Noise(kSecond * kInputs), bias = Noise(kFirst + kSecond);
  std::vector<std::unique_ptr<Matrix>> parts;
  parts.push_back(backend_->PackQuantized(first.view()));
  parts.push_back(backend_->PackMatrix({{{second.data(), DType::kF32, kSecond, kInputs}}}));
  const StackedMatrix stack(std::move(parts));

  Grid x(kRows, kInputs, Noise(kRows * kInputs)), out(kRows, kFirst + kSecond);
  Grid apart(kRows, kFirst + kSecond);
  const Rows all = VectorOf(bias);
  backend_->Run(MatMulOp{x.rows(), &stack, all, WriteMode::kOverwrite, out.rows()});
  backend_->Run(MatMulOp{x.rows(), stack.parts()[0].get(), all.Columns(0, kFirst),
                         WriteMode::kOverwrite, apart.rows().Columns(0, kFirst)});
  backend_->Run(MatMulOp{x.rows(), stack.parts()[1].get(), all.Columns(kFirst, kSecond),
                         WriteMode::kOverwrite, apart.rows().Columns(kFirst, kSecond)});
  EXPECT_TRUE(SameBits(out.Values(), apart.Values()));
}

KVRELAY_FOR_EACH_BACKEND(QuantizedProductTest);

}  // namespace
}  // namespace kvrelay
