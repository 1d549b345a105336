// The contract of the ops that involve no KV cache.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>

#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

class MatrixTest : public BackendTest {
 protected:
  static std::unique_ptr<Matrix> Pack(Backend& backend, std::span<const float> values, DType dtype,
                                      int num_outputs) {
    const std::vector<std::byte> stored = Encode(values, dtype);
    const int num_inputs = static_cast<int>(values.size()) / num_outputs;
    const HostMatrix parts[] = {{stored.data(), dtype, num_outputs, num_inputs}};
    return backend.PackMatrix(parts);
  }

  void CheckProduct(DType dtype, int num_rows, int num_outputs, int num_inputs) {
    const bool has_bias = Below(2) == 0;
    const WriteMode mode = Below(2) == 0 ? WriteMode::kAdd : WriteMode::kOverwrite;
    const std::vector<float> weights = Rounded(Noise(num_outputs * num_inputs), dtype);
    const std::vector<float> bias = Noise(num_outputs);
    Grid x(num_rows, num_inputs,
           Rounded(Noise(num_rows * num_inputs), RoundsInputs(dtype) ? dtype : DType::kF32));
    Grid out(num_rows, num_outputs);
    if (mode == WriteMode::kAdd) out = Grid(num_rows, num_outputs, Noise(num_rows * num_outputs));

    std::vector<double> expected;
    for (int r = 0; r < num_rows; ++r) {
      const float* row = x.row(r);
      const float* weight = weights.data();
      for (int n = 0; n < num_outputs; ++n) {
        double sum = has_bias ? bias[n] : 0;
        for (int k = 0; k < num_inputs; ++k) sum += double{row[k]} * *weight++;
        expected.push_back(mode == WriteMode::kAdd ? sum + out.row(r)[n] : sum);
      }
    }
    backend_->Run(MatMulOp{x.rows(), Pack(*backend_, weights, dtype, num_outputs).get(),
                           has_bias ? VectorOf(bias) : Rows{}, mode, out.rows()});
    EXPECT_TRUE(Near(out.Values(), expected, 1e-6 + 1e-7 * num_inputs))
        << NameOf(dtype) << ", " << num_rows << " by " << num_inputs << " to " << num_outputs;
  }
};

TEST_P(MatrixTest, ProductMatchesDoublesAtAwkwardSizes) {
  for (const DType dtype : kDTypes) {
    for (int num_rows = 1; num_rows <= 26; ++num_rows) {
      CheckProduct(dtype, num_rows, 1 + Below(70), 1 + Below(20));
    }
    for (const int num_rows : {1, 2, 3, 4}) CheckProduct(dtype, num_rows, 333, 9);
    for (const int num_rows : {1, 13, 41}) CheckProduct(dtype, num_rows, 35, 1301);
    for (const int num_rows : {1, 9}) CheckProduct(dtype, num_rows, 19, 2312);
    CheckProduct(dtype, 401, 33, 5);
    CheckProduct(dtype, 1, 1, 1);
  }
}

TEST_P(MatrixTest, ARowHasTheSameBitsInAnyBatchOnAnyNumberOfThreads) {
  constexpr int kRows = 90;
  constexpr int kOutputs = 139;
  constexpr int kInputs = 1301;
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  const std::vector<float> weights = Noise(kOutputs * kInputs);
  const std::vector<float> bias = Noise(kOutputs);
  const std::vector<float> residual = Noise(kRows * kOutputs);
  Grid x(kRows, kInputs, Noise(kRows * kInputs));

  for (const DType dtype : kDTypes) {
    const auto multiply = [&](Backend& backend, const std::vector<int>& batch_sizes) {
      const std::unique_ptr<Matrix> matrix = Pack(backend, weights, dtype, kOutputs);
      Grid out(kRows, kOutputs, residual);
      int first = 0;
      for (const int count : batch_sizes) {
        backend.Run(MatMulOp{x.rows(first, count), matrix.get(), VectorOf(bias), WriteMode::kAdd,
                             out.rows(first, count)});
        first += count;
      }
      return out.Values();
    };
    const std::vector<float> alone = multiply(*backend_, std::vector<int>(kRows, 1));
    EXPECT_TRUE(Same(multiply(*backend_, {kRows}), alone, 1e-4));
    EXPECT_TRUE(Same(multiply(*threaded, {1, 2, 3, 4, 5, 6, 0, 11, 17, 41}), alone, 1e-4));
  }
}

TEST_P(MatrixTest, ANanStaysInItsOwnRowAndOutput) {
  for (const DType dtype : kDTypes) {
    const std::vector<float> weights = {1, 2, 3, kNan, 0, 0, 4, 5, 6};
    Grid x(2, 3, std::vector<float>{kNan, 0, 0, 1, 1, 1});
    Grid out(2, 3);
    backend_->Run(MatMulOp{
        x.rows(), Pack(*backend_, weights, dtype, 3).get(), {}, WriteMode::kOverwrite, out.rows()});
    EXPECT_TRUE(std::isnan(out.row(0)[0]));
    EXPECT_EQ(out.row(1)[0], 6);
    EXPECT_TRUE(std::isnan(out.row(1)[1]));
    EXPECT_EQ(out.row(1)[2], 15);
  }
}

TEST_P(MatrixTest, StacksUnalignedAndTransposedPartsOfAnyTypeWithoutLoss) {
  constexpr int kTop = 21;
  constexpr int kBottom = 19;
  constexpr int kCols = 131;
  for (const DType dtype : kDTypes) {
    std::vector<float> expected = Rounded(Noise(kTop * kCols), dtype);
    std::vector<std::byte> top = Encode(expected, dtype);
    top.insert(top.begin(), std::byte{0});
    const std::vector<float> columns = Rounded(Noise(kCols * kBottom), dtype);
    const std::vector<std::byte> bottom = Encode(columns, dtype);
    for (int i = 0; i < kBottom * kCols; ++i) {
      expected.push_back(columns[i % kCols * kBottom + i / kCols]);
    }
    const HostMatrix parts[] = {{&top[1], dtype, kTop, kCols},
                                {bottom.data(), dtype, kBottom, kCols, true}};
    const std::unique_ptr<Matrix> matrix = backend_->PackMatrix(parts);
    ASSERT_EQ(matrix->num_rows(), kTop + kBottom);
    ASSERT_EQ(matrix->num_cols(), kCols);

    std::vector<int32_t> ids(kTop + kBottom);
    for (int i = 0; i < kTop + kBottom; ++i) ids[i] = i;
    Grid out(kTop + kBottom, kCols);
    backend_->Run(EmbedOp{matrix.get(), ids, WriteMode::kOverwrite, out.rows()});
    EXPECT_TRUE(SameBits(out.Values(), expected));
  }
}

TEST_P(MatrixTest, AFusedProductHasTheBitsOfItsTwoSteps) {
  constexpr int kRows = 3, kOutputs = 21;
  for (const DType dtype : kDTypes) {
    for (const int size : {5, 64, 2059}) {
      const auto matrix = Pack(*backend_, Noise(kOutputs * size), dtype, kOutputs);
      const std::vector<float> weight = Noise(size), bias = Noise(std::max(size, kOutputs));
      Grid x(kRows, size, Noise(kRows * size)), gate(kRows, size, Noise(kRows * size));
      Grid middle(kRows, size), fused(kRows, kOutputs), apart(kRows, kOutputs);
      const NormalizeOp norm{NormKind::kLayer, 0.01F,
                             VectorOf(weight), VectorOf(bias).Columns(0, size),
                             x.rows(),         middle.rows()};
      MatMulOp product{middle.rows(), matrix.get(), VectorOf(bias).Columns(0, kOutputs),
                       WriteMode::kOverwrite, fused.rows()};
      backend_->RunFused(norm, product);
      product.out = apart.rows();
      backend_->Run(norm);
      backend_->Run(product);
      EXPECT_TRUE(SameBits(fused.Values(), apart.Values())) << size;

      Grid copy = x;
      backend_->RunFused(ActivateOp{Activation::kSilu, copy.rows(), gate.rows()},
                         {copy.rows(), matrix.get(), {}, WriteMode::kAdd, fused.rows()});
      backend_->Run(ActivateOp{Activation::kSilu, x.rows(), gate.rows()});
      backend_->Run(MatMulOp{x.rows(), matrix.get(), {}, WriteMode::kAdd, apart.rows()});
      EXPECT_TRUE(SameBits(fused.Values(), apart.Values())) << size;

      // No back end has a fused kernel for this op.
      backend_->RunFused(ScaleOp{3, x.rows(), WriteMode::kOverwrite, middle.rows()},
                         {middle.rows(), matrix.get(), {}, WriteMode::kAdd, fused.rows()});
      backend_->Run(ScaleOp{3, x.rows(), WriteMode::kOverwrite, x.rows()});
      backend_->Run(MatMulOp{x.rows(), matrix.get(), {}, WriteMode::kAdd, apart.rows()});
      EXPECT_TRUE(SameBits(fused.Values(), apart.Values())) << size;
    }
  }
}

TEST_P(MatrixTest, EmbedCanAddToWhatIsThere) {
  const std::vector<float> table = {1, 2, 3, 4, 5, 6};
  const int32_t ids[] = {2, 0, 2};
  Grid out(3, 2, std::vector<float>{10, 20, 30, 40, 50, 60});
  backend_->Run(
      EmbedOp{Pack(*backend_, table, DType::kBF16, 3).get(), ids, WriteMode::kAdd, out.rows()});
  EXPECT_EQ(out.Values(), (std::vector<float>{15, 26, 31, 42, 55, 66}));
}

KVRELAY_FOR_EACH_BACKEND(MatrixTest);

using RowOpsTest = BackendTest;

// `values` are the rows of op.x, one after another.
std::vector<double> Normalized(const NormalizeOp& op, const std::vector<float>& values) {
  const int size = op.weight.num_cols, num_weights = op.weight.num_rows * size;
  std::vector<double> out;
  for (const float* group = values.data(); out.size() < values.size(); group += size) {
    double mean = 0;
    double mean_square = 0;
    for (int i = 0; i < size; ++i) {
      if (op.kind == NormKind::kLayer) mean += double{group[i]} / size;
      mean_square += double{group[i]} * group[i] / size;
    }
    const double deviation = std::sqrt(mean_square - mean * mean + op.epsilon);
    for (int i = 0; i < size; ++i) {
      const size_t index = out.size() % num_weights;
      out.push_back((group[i] - mean) / deviation * op.weight.row(0)[index] +
                    (op.bias.is_absent() ? 0 : op.bias.row(0)[index]));
    }
  }
  return out;
}

TEST_P(RowOpsTest, NormsMatchDoublesInGroupsAndInPlace) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    for (const int size : {1, 3, 8, 15, 16, 17, 33, 576, 4100}) {
      const std::vector<float> weight = Noise(size);
      const std::vector<float> bias = Noise(size);
      std::vector<float> values = Noise(2 * 3 * size);
      for (float& value : values) value += 2;
      Grid x(2, 3 * size, values);
      Grid out(2, 3 * size);
      NormalizeOp op{kind,     0.01F,     VectorOf(weight), size % 2 == 1 ? VectorOf(bias) : Rows{},
                     x.rows(), out.rows()};
      backend_->Run(op);
      EXPECT_TRUE(Near(out.Values(), Normalized(op, values), 2e-6)) << size;
      op.out = x.rows();
      backend_->Run(op);
      EXPECT_TRUE(SameBits(x.Values(), out.Values())) << size;
    }
  }
}

TEST_P(RowOpsTest, EachGroupCanHaveANormOfItsOwn) {
  constexpr int kGroups = 3, kSize = 11;
  std::vector<float> weight = Noise(kGroups * kSize), bias = Noise(kGroups * kSize);
  const std::vector<float> values = Noise(2 * kGroups * kSize);
  Grid x(2, kGroups * kSize, values);
  const NormalizeOp op{.kind = NormKind::kLayer,
                       .epsilon = 0.01F,
                       .weight = {weight.data(), kGroups, kSize, kSize},
                       .bias = {bias.data(), kGroups, kSize, kSize},
                       .x = x.rows(),
                       .out = x.rows()};
  backend_->Run(op);
  EXPECT_TRUE(Near(x.Values(), Normalized(op, values), 2e-6));
}

TEST_P(RowOpsTest, ATensorOfAnotherTypeIsRefusedAndNothingIsWritten) {
  Grid x(1, 2, std::vector<float>{1, 2}), out(1, 2, std::vector<float>{3, 4});
  ScaleOp op{2, x.rows(), WriteMode::kOverwrite, out.rows()};
  op.x.dtype = DType::kBF16;
  EXPECT_THROW(backend_->Run(op), std::logic_error);
  EXPECT_EQ(out.Values(), (std::vector<float>{3, 4}));
}

TEST_P(RowOpsTest, ScaledRowsReplaceThemselvesOrAddToOthers) {
  for (const int size : {1, 7, 16, 37, 2051}) {
    const std::vector<float> values = Noise(2 * size), old = Noise(2 * size);
    std::vector<double> scaled, added;
    for (int i = 0; i < 2 * size; ++i) {
      scaled.push_back(-1.75 * values[i]);
      added.push_back(scaled[i] + old[i]);
    }
    Grid x(2, size, values), out(2, size, old);
    backend_->Run(ScaleOp{-1.75F, x.rows(), WriteMode::kAdd, out.rows()});
    EXPECT_TRUE(Near(out.Values(), added, 2e-7)) << size;
    backend_->Run(ScaleOp{-1.75F, x.rows(), WriteMode::kOverwrite, x.rows()});
    EXPECT_TRUE(Near(x.Values(), scaled, 2e-7)) << size;
  }
}

TEST_P(RowOpsTest, SoftCapsMatchDoublesFromTinyToHugeInputsAndKeepANan) {
  constexpr int kCols = 2051;
  for (const float magnitude : {1e-3F, 3.0F, 20.0F, 200.0F, 1e30F}) {
    const std::vector<float> values = Noise(2 * kCols, magnitude);
    std::vector<double> expected(values.begin(), values.end());
    for (double& value : expected) value = 30 * std::tanh(value / 30);
    Grid x(2, kCols, values);
    backend_->Run(SoftCapOp{30, x.rows()});
    EXPECT_TRUE(Near(x.Values(), expected, 1e-6)) << magnitude;
  }
  Grid odd(1, 2, std::vector<float>{kNan, -INFINITY});
  backend_->Run(SoftCapOp{30, odd.rows()});
  EXPECT_TRUE(std::isnan(odd.Values()[0]));
  EXPECT_EQ(odd.Values()[1], -30);
}

TEST_P(RowOpsTest, AGateMultipliesElementsOrWholeRowsByItsSigmoid) {
  constexpr int kRows = 3, kCols = 203;
  for (const int num_gates : {1, kCols}) {
    const std::vector<float> values = Noise(kRows * kCols);
    std::vector<float> gate_values = Noise(kRows * num_gates, 8);
    gate_values.front() = -200;  // e^200 is no float.
    std::vector<double> expected(values.begin(), values.end());
    for (int i = 0; i < kRows * kCols; ++i) {
      expected[i] /= 1 + std::exp(-double{gate_values[num_gates > 1 ? i : i / kCols]});
    }
    Grid x(kRows, kCols, values), gates(kRows, num_gates, gate_values);
    backend_->Run(GateOp{x.rows(), gates.rows()});
    EXPECT_TRUE(Near(x.Values(), expected, 1e-6)) << num_gates;
  }
}

double Activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST_P(RowOpsTest, TheClampedActivationCapsTheGateClampsTheMultiplierAndKeepsNan) {
  constexpr int kCols = 203;
  std::vector<float> values = Noise(kCols, 12), factors = Noise(kCols, 12);
  std::vector<double> expected;
  for (int i = 0; i < kCols; ++i) {
    const double gate = std::min(7.0F, values[i]);
    expected.push_back(gate / (1 + std::exp(-1.702 * gate)) *
                       (1 + double{std::clamp(factors[i], -7.0F, 7.0F)}));
  }
  Grid x(1, kCols, values);
  backend_->Run(ActivateOp{Activation::kClampedSwiglu, x.rows(), VectorOf(factors)});
  EXPECT_TRUE(Near(x.Values(), expected, 1e-6));

  values[0] = factors[1] = kNan;
  x = Grid(1, kCols, values);
  backend_->Run(ActivateOp{Activation::kClampedSwiglu, x.rows(), VectorOf(factors)});
  EXPECT_TRUE(std::isnan(x.Values()[0]) && std::isnan(x.Values()[1]));
}

TEST_P(RowOpsTest, ActivationsMatchDoublesFromTinyToHugeInputs) {
  constexpr int kCols = 203;
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const float magnitude : {1e-3F, 3.0F, 20.0F, 200.0F, 1e30F}) {
      const std::vector<float> values = Noise(2 * kCols, magnitude);
      const std::vector<float> factors = Noise(2 * kCols);
      std::vector<double> plain;
      std::vector<double> gated;
      for (int i = 0; i < 2 * kCols; ++i) {
        plain.push_back(Activated(activation, values[i]));
        gated.push_back(plain[i] * factors[i]);
      }
      Grid x(2, kCols, values);
      backend_->Run(ActivateOp{activation, x.rows(), {}});
      EXPECT_TRUE(Near(x.Values(), plain, 3e-7)) << magnitude;
      x = Grid(2, kCols, values);
      backend_->Run(ActivateOp{activation, x.rows(), Grid(2, kCols, factors).rows()});
      EXPECT_TRUE(Near(x.Values(), gated, 3e-7)) << magnitude;
    }
  }
}

TEST_P(RowOpsTest, ARowHasTheSameBitsAloneAsAmongManyOnThreads) {
  constexpr int kRows = 150;
  constexpr int kCols = 203;
  const std::vector<float> weight = Noise(kCols);
  const auto apply = [&](Backend& backend, Rows rows) {
    backend.Run(NormalizeOp{NormKind::kLayer, 1e-5F, VectorOf(weight), {}, rows, rows});
    backend.Run(ActivateOp{Activation::kGeluTanh, rows, {}});
  };
  Grid together(kRows, kCols, Noise(kRows * kCols));
  Grid alone = together;
  apply(*CreateBackend(3), together.rows());
  for (int r = 0; r < kRows; ++r) apply(*backend_, alone.rows(r, 1));
  EXPECT_TRUE(SameBits(together.Values(), alone.Values()));
}

TEST_P(RowOpsTest, SelectedRowsCanOverwriteTheirSourceAndBeDownloaded) {
  const std::unique_ptr<Buffer> buffer =
      backend_->Upload(std::vector<float>{0, 1, 2, 3, 4, 5, 6, 7});
  const int32_t indices[] = {0, 2, 3};
  const Rows selected = buffer->View(3, 2);
  backend_->Run(SelectRowsOp{buffer->View(4, 2), indices, selected});
  EXPECT_TRUE(SameBits(backend_->Download(selected), std::vector<float>{0, 1, 4, 5, 6, 7}));
}

KVRELAY_FOR_EACH_BACKEND(RowOpsTest);

}  // namespace
}  // namespace kvrelay
