// Which kernel multiplies by quantised weights on the emulated GPU, what it gives and what memory
// it takes, also when the GPU is older or has a fault.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/runtime.h"
#include "kernels/reference/noise_weights.h"
#include "tests/cuda/emulation/device.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/quantized_checkpoints.h"

namespace kvrelay {
namespace {

// FP8 weights as a checkpoint's reader packs them, with a scale for each `height` by `width`.
// Their checkpoint declares FP8 activations.
class Fp8Weights {
 public:
  Fp8Weights(int num_rows, int num_cols, int height, int width)
      : view_{{.codes = Codes::kFp8, .scale_type = ScaleType::kBF16, .superblock_size = 4},
              num_rows,
              num_cols},
        bytes_(view_.size_bytes()) {
    std::minstd_rand random;
    QuantizedRow row(view_.encoding, num_cols);
    for (int index = 0; index < num_rows; ++index) {
      for (int i = 0; i < std::ssize(row.scales); ++i) {
        row.scales[i] = 0x3A80 + (37 * (index / height) + 59 * (128 * i / width)) % 256;
      }
      for (uint8_t& code : row.codes) code = random() % 127 + random() % 2 * 128;
      row.PackInto(bytes_.data(), index);
    }
    view_.data = bytes_.data();
    view_.allows_fp8_inputs = true;
  }

  const QuantizedMatrix& view() const { return view_; }

 private:
  QuantizedMatrix view_;
  std::vector<std::byte> bytes_;
};

constexpr int kAll = 1 << 20;

// Rounds a row to the nearest levels of E4M3, under the scale that takes its largest to 448.
void RoundToFp8(std::span<float> row) {
  float largest = 0;
  for (const float value : row) largest = std::max(largest, std::abs(value));
  for (float& value : row) {
    const float level = value * (448 / largest);
    const int exponent = std::max(std::ilogb(level), -6) - 3;  // Of the step between levels.
    value = std::ldexp(std::nearbyint(std::ldexp(level, -exponent)), exponent) * (largest / 448);
  }
}

class ProductTest : public testing::Test {
 protected:
  enum class Rounds { kWeightsToBf16, kInputsToFp8 };

  ~ProductTest() override { unsetenv("KVRELAY_EMULATED_GPU"); }

  void Start(const char* fault = "") {
    setenv("KVRELAY_EMULATED_GPU", fault, /*replace=*/1);
    warnings.clear();
    backend_ = nullptr;
    backend_ = CreateCudaBackend(0, [](const std::string& text) { warnings += text; }).backend;
  }

  std::vector<float> Noise(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return Rounded(values, DType::kBF16);
  }

  // Adds a product and a bias to old values, in a graph, with only the memory that was reserved.
  void ExpectProduct(int m, const QuantizedMatrix& weights, Rounds rounds) {
    const int n = weights.num_rows, k = weights.num_cols;
    std::vector<float> x = Noise(m * k), w(n * k);
    for (int i = 0; i < m * k; ++i) x[i] = std::ldexp(x[i], -(i / k % 5));
    const std::vector<float> bias = Noise(n), old = Noise(m * n);
    const auto inputs = backend_->Upload(x), biases = backend_->Upload(bias);
    const auto out = backend_->Upload(old);
    const std::unique_ptr<Matrix> matrix = backend_->PackQuantized(weights);
    backend_->Reserve({.num_rows = m});

    const emulation::Counts before = emulation::counts;
    const std::unique_ptr<Graph> graph = backend_->Capture([&] {
      backend_->Run(MatMulOp{inputs->View(m, k), matrix.get(), biases->View(1, n), WriteMode::kAdd,
                             out->View(m, n)});
    });
    ASSERT_NE(graph, nullptr) << warnings;
    graph->Replay();
    backend_->Finish();
    EXPECT_EQ(emulation::counts.num_allocations, before.num_allocations);
    num_fp8_products_ = emulation::counts.num_fp8_products - before.num_fp8_products;

    for (int row = 0; row < n; ++row) weights.ReadRow(row, /*add=*/false, &w[row * k]);
    if (rounds == Rounds::kWeightsToBf16) w = Rounded(w, DType::kBF16);
    for (int row = 0; row < m && rounds == Rounds::kInputsToFp8; ++row) {
      RoundToFp8(std::span(x).subspan(row * k, k));
    }
    std::vector<double> expected;
    for (int i = 0; i < m * n; ++i) {
      expected.push_back(double{old[i]} + bias[i % n]);
      for (int j = 0; j < k; ++j) expected[i] += double{x[i / n * k + j]} * w[i % n * k + j];
    }
    EXPECT_TRUE(Near(backend_->Download(out->View(m, n)), expected, 2e-5))
        << m << " x " << n << " x " << k;
  }

  // Runs one product with tensors in f32, and again in bf16. The second result must be the
  // first, rounded once. Returns how many kernels fewer it took.
  int64_t ExpectBf16Product(int m, const Matrix& weights, WriteMode mode) {
    const int n = weights.num_rows(), k = weights.num_cols();
    const std::vector<float> x = Noise(m * k), old = Noise(m * n);
    const auto bias =
        backend_->Upload(mode == WriteMode::kOverwrite ? Noise(n) : std::vector<float>(n));
    const auto wide_x = backend_->Upload(x), wide_out = backend_->Upload(old);
    const auto narrow_x = backend_->Allocate(m * k), narrow_out = backend_->Allocate(m * n);
    const auto copy = [&](Rows from, Rows to) { backend_->Run(ScaleOp{.x = from, .out = to}); };
    const auto download = [&](Rows rows) {
      const std::span<const float> values = backend_->Download(rows);
      return std::vector(values.begin(), values.end());
    };
    const MatMulOp wide{wide_x->View(m, k), &weights, bias->View(1, n), mode, wide_out->View(m, n)};
    const MatMulOp narrow{narrow_x->View(m, k, DType::kBF16), &weights, wide.bias, mode,
                          narrow_out->View(m, n, DType::kBF16)};
    copy(wide.x, narrow.x);
    copy(wide.out, narrow.out);
    const auto count_kernels = [&](const MatMulOp& op) {
      backend_->Finish();
      const int64_t before = emulation::counts.num_kernels_run;
      backend_->Run(op);
      backend_->Finish();
      return emulation::counts.num_kernels_run - before;
    };
    const int64_t num_saved = count_kernels(wide) - count_kernels(narrow);

    const std::vector<float> expected = Rounded(download(wide.out), DType::kBF16);
    copy(narrow.out, wide.out);
    EXPECT_TRUE(SameBits(download(wide.out), expected));
    copy(narrow.x, wide.x);
    EXPECT_TRUE(SameBits(download(wide.x), x)) << "the product changed its input";
    return num_saved;
  }

  static inline std::string warnings;
  std::mt19937 random_;
  std::unique_ptr<Backend> backend_;
  int64_t num_fp8_products_ = 0;  // In the last ExpectProduct().
};

TEST_F(ProductTest, LargeBatchesEqualAFloat64LoopWithAndWithoutWarpgroups) {
  for (const std::string fault : {"", "wrong_warpgroups"}) {
    SCOPED_TRACE(fault);
    Start(fault.c_str());
    // Several tiles each way; splits that go round the ring of stages; and two uneven bands.
    ExpectProduct(130, NoiseWeights(kPlainInt4, 259, 70).view(), Rounds::kWeightsToBf16);
    ExpectProduct(65, NoiseWeights(kPlainInt8, 35, 1500).view(), Rounds::kWeightsToBf16);
    ExpectProduct(2050, NoiseWeights(kPlainInt4, 3, 20).view(), Rounds::kWeightsToBf16);
    ExpectProduct(70, NoiseWeights(kExampleEncodings[2].encoding, 40, 300).view(),
                  Rounds::kWeightsToBf16);
    EXPECT_EQ(warnings.starts_with("not using Hopper's kernel for quantised"), !fault.empty());
  }
}

TEST_F(ProductTest, EveryKernelWritesBf16AndReadsWholeBlocksOfItWithoutAConversion) {
  constexpr int kOutputs = 37;
  for (const char* fault : {"", "wrong_warpgroups"}) {
    Start(fault);
    // The first has splits, and the second needs padding.
    for (const int k : {160, 40}) {
      const std::vector<std::byte> bf16 = Encode(Noise(kOutputs * k), DType::kBF16);
      const std::unique_ptr<Matrix> matrices[] = {
          backend_->PackMatrix({{{bf16.data(), DType::kBF16, kOutputs, k}}}),
          backend_->PackQuantized(NoiseWeights(kPlainInt4, kOutputs, k).view()),
          backend_->PackQuantized(
              NoiseWeights(kPlainInt4, kOutputs, k, /*shuffles_inputs=*/true).view()),
          backend_->PackQuantized(Fp8Weights(kOutputs, k, 1, kAll).view())};
      for (const std::unique_ptr<Matrix>& matrix : matrices) {
        for (const int m : {3, 20, 70}) {
          SCOPED_TRACE(testing::Message()
                       << fault << " matrix " << &matrix - matrices << ", " << m << " x " << k);
          for (const WriteMode mode : {WriteMode::kOverwrite, WriteMode::kAdd}) {
            EXPECT_EQ(ExpectBf16Product(m, *matrix, mode), k == 160 ? 1 : 0);
          }
        }
      }
    }
  }
}

TEST_F(ProductTest, Fp8WithAScaleForATensorOrARowGoesThroughCublasLtAboveSixteenRows) {
  Start();
  for (const int height : {kAll, 1}) {
    const Fp8Weights weights(37, 2100, height, kAll);
    ExpectProduct(16, weights.view(), Rounds::kWeightsToBf16);
    EXPECT_EQ(num_fp8_products_, 0);
    ExpectProduct(17, weights.view(), Rounds::kInputsToFp8);
    EXPECT_EQ(num_fp8_products_, 1);
  }
  EXPECT_EQ(warnings, "");
}

TEST_F(ProductTest, WeightOnlyFp8KeepsItsInputsInBf16AndDoesNotNeedCublasLt) {
  const Fp8Weights weights(37, 200, 1, kAll);
  QuantizedMatrix weight_only = weights.view();
  weight_only.allows_fp8_inputs = false;
  Start("no_cublas_lt");
  ExpectProduct(20, weight_only, Rounds::kWeightsToBf16);
  EXPECT_EQ(warnings, "");

  Start();
  backend_->PackQuantized(weights.view());  // Another matrix brings cuBLASLt into use.
  for (const int m : {20, 70}) {
    ExpectProduct(m, weight_only, Rounds::kWeightsToBf16);
    EXPECT_EQ(num_fp8_products_, 0);
  }
}

TEST_F(ProductTest, AnFp8ProductThatExceedsTheScratchMemoryRunsInPieces) {
  Start();
  ExpectProduct(530, Fp8Weights(270, 20, 1, kAll).view(), Rounds::kInputsToFp8);
  EXPECT_EQ(num_fp8_products_, 3);
}

TEST_F(ProductTest, Fp8WithScalesForBlocksOrGroupsUsesOurKernels) {
  Start();
  for (const int height : {32, 1}) {
    for (const int m : {3, 20, 70}) {
      ExpectProduct(m, Fp8Weights(70, 300, height, 128).view(), Rounds::kWeightsToBf16);
      EXPECT_EQ(num_fp8_products_, 0);
    }
  }
}

TEST_F(ProductTest, Fp8UsesOurKernelsWhereCublasLtCannotServeAndWarnsOfAFault) {
  const std::pair<const char*, std::string> cases[] = {{"ampere", ""},
                                                       {"no_narrow_fp8", ""},
                                                       {"no_cublas_lt", "failed to start"},
                                                       {"wrong_fp8", "the reference gives"}};
  for (const auto& [fault, cause] : cases) {
    SCOPED_TRACE(fault);
    Start(fault);
    ExpectProduct(20, Fp8Weights(37, 200, 1, kAll).view(), Rounds::kWeightsToBf16);
    EXPECT_EQ(num_fp8_products_, 0);
    EXPECT_EQ(warnings.starts_with("not using cuBLASLt"), !cause.empty());
    EXPECT_NE(warnings.find(cause), std::string::npos) << warnings;
  }
}

TEST_F(ProductTest, AnInputThatIsNotFiniteSpoilsOnlyItsOwnRowOfAnFp8Product) {
  constexpr int kRows = 17, kInputs = 40;
  Start();
  std::vector<float> x(kRows * kInputs);
  x[kInputs + 35] = kNan;
  x[2 * kInputs + 3] = -INFINITY;
  x[3 * kInputs + 3] = 1e-38F;
  const auto inputs = backend_->Upload(x), out = backend_->Allocate(kRows);
  const auto matrix = backend_->PackQuantized(Fp8Weights(1, kInputs, 1, kAll).view());
  backend_->Run(MatMulOp{
      .x = inputs->View(kRows, kInputs), .weights = matrix.get(), .out = out->View(kRows, 1)});
  const std::span<const float> results = backend_->Download(out->View(kRows, 1));
  EXPECT_EQ(results[0], 0);
  EXPECT_FALSE(std::isfinite(results[1]));
  EXPECT_FALSE(std::isfinite(results[2]));
  EXPECT_NEAR(results[3], 0, 1e-30);
}

TEST_F(ProductTest, AnFp8CheckpointGoesThroughCublasLtOnlyIfItDeclaresFp8Activations) {
  Start();
  backend_->PackQuantized(Fp8Weights(1, 1, 1, kAll).view());  // Runs the check of cuBLASLt.
  const std::pair<std::string, const char*> cases[] = {
      {"compressed_fp8", R"({"quantization_config": {
         "quant_method": "compressed-tensors", "config_groups": {"group_0": {
           "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
           "input_activations": {"type": "float", "num_bits": 8, "strategy": "token"}}}}})"},
      {"fp8_tensor",
       R"({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}})"}};
  for (const auto& [name, declaration] : cases) {
    SCOPED_TRACE(name);
    const test::QuantizedCheckpoint checkpoint(name);
    const auto count_fp8_products = [&](const std::filesystem::path& model) {
      test::ExpectedLogits expected = checkpoint.expected.For(model);
      expected.SkipLogits(20);  // Each position with logits ends a chunk.
      const int64_t before = emulation::counts.num_fp8_products;
      EXPECT_LT(expected.ErrorOn(*backend_), checkpoint.tolerance());
      return emulation::counts.num_fp8_products - before;
    };
    EXPECT_EQ(count_fp8_products(checkpoint.model), 0);
    const test::CheckpointCopy declared("../quantized/" + name);
    declared.SetConfig(declaration);
    EXPECT_GT(count_fp8_products(declared.path()), 0);
  }
}

TEST_F(ProductTest, Fp8ExpertsEqualTheirWeightsInBf16WhateverTheirScales) {
  constexpr int kSize = 160, kExperts = 3;
  Start();
  std::vector<std::unique_ptr<Matrix>> held;
  std::vector<ExpertLayer> layers(2, {.routing = {kExperts, 2}});
  const auto add = [&](const Fp8Weights& fp8, std::vector<const Matrix*> ExpertLayer::*list) {
    const QuantizedMatrix& view = fp8.view();
    std::vector<float> values(view.num_rows * kSize);
    for (int row = 0; row < view.num_rows; ++row) {
      view.ReadRow(row, /*add=*/false, &values[row * kSize]);
    }
    const std::vector<std::byte> bf16 = Encode(values, DType::kBF16);
    (layers[0].*list).push_back(held.emplace_back(backend_->PackQuantized(view)).get());
    held.push_back(backend_->PackMatrix({{{bf16.data(), DType::kBF16, view.num_rows, kSize}}}));
    (layers[1].*list).push_back(held.back().get());
  };
  for (const auto& [height, width] : {std::pair(1, kAll), {32, 128}, {1, 128}}) {
    add({2 * kSize, kSize, height, width}, &ExpertLayer::in);
    add({kSize, kSize, height, width}, &ExpertLayer::out);
  }
  const std::unique_ptr<ExpertMixer> mixer = backend_->CreateExpertMixer(layers);
  for (const int m : {2, 9}) {
    const auto x = backend_->Upload(Noise(m * kSize)),
               scores = backend_->Upload(Noise(m * kExperts));
    const auto out = backend_->Allocate(m * kSize);
    const auto mix = [&](int layer) {
      mixer->Mix(layer, x->View(m, kSize), scores->View(m, kExperts), out->View(m, kSize));
      const std::span<const float> values = backend_->Download(out->View(m, kSize));
      return std::vector(values.begin(), values.end());
    };
    const std::vector<float> expected = mix(1);
    EXPECT_TRUE(Near(mix(0), std::vector<double>(expected.begin(), expected.end()), 1e-3));
  }
}

TEST_F(ProductTest, Fp8WeightsAreHeldOnceAndTakeNoMoreThanOnTheHost) {
  Start();
  for (const auto& [height, width] : {std::pair(kAll, kAll), {1, kAll}, {128, 128}}) {
    const Fp8Weights weights(256, 512, height, width);
    EXPECT_LE(backend_->PackQuantized(weights.view())->size_bytes(), weights.view().size_bytes());
  }
}

TEST_F(ProductTest, TheWeightsOfTheStartUpCheckReserveNothing) {
  constexpr int kRows = 1000;
  Start();
  const int64_t before = cuda::Memory::TotalOn(0);
  backend_->Reserve({.num_rows = kRows});
  // All that is left is the list of token ids.
  EXPECT_LE(cuda::Memory::TotalOn(0) - before, kRows * sizeof(int32_t));
}

}  // namespace
}  // namespace kvrelay
