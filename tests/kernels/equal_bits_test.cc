// Every CPU target of one numerics name computes the same bits. The tests also print digests of
// their results, which scripts/test-neon compares between x86 and Arm.

#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/noise_weights.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/recurrent_layer.h"

namespace kvrelay {
namespace {

struct WeightType {
  DType dtype;
  WeightFormat format = WeightFormat::kAsStored;

  std::string name() const {
    return std::string(format == WeightFormat::kAsStored ? NameOf(dtype) : NameOf(format));
  }
};

// A decoder of one layer that uses every op with arithmetic, at sizes that no vector width divides.
// Its weights are seeded noise.
class SmallDecoder {
 public:
  static constexpr int kHidden = 54, kHeads = 3, kDim = 22, kVocab = 70, kMaxTokens = 96;
  static constexpr int kQueryCols = kHeads * kDim, kQkvCols = kQueryCols + 2 * kDim;

  // Every third weight, and every weight of the first value dimension, is multiplied by `shrink`.
  SmallDecoder(Backend& backend, WeightType weights, DType kv_dtype, float shrink)
      : backend_(backend),
        weights_(weights),
        shrink_(shrink),
        table_(Pack(kVocab, kHidden)),
        qkv_(Pack(kQkvCols, kHidden)),
        out_(Pack(kHidden, kQueryCols)),
        gate_up_(Pack(2 * kHidden, kHidden)),
        down_(Pack(kHidden, kHidden)),
        norm_(Values(kHidden)),
        store_(backend.CreateKvStore({1, 1, kDim, 16, kv_dtype}, kMaxTokens / 16)),
        attention_(backend.CreateAttention({.num_heads = kHeads,
                                            .num_kv_heads = 1,
                                            .head_dim = kDim,
                                            .score_scale = 0.3F,
                                            .ropes = {{Values(kDim / 2)}},
                                            .score_cap = 30})) {}

  // Returns the attention outputs of the next tokens, followed by their logits.
  std::vector<float> Step(int count) {
    std::vector<int32_t> positions(count), ids;
    std::iota(positions.begin(), positions.end(), length_);
    for (const int32_t position : positions) ids.push_back(position * 13 % kVocab);
    length_ += count;
    const PageId pages[] = {2, 0, 5, 1, 4, 3};
    const int32_t qo_indptr[] = {0, count}, kv_indptr[] = {0, (length_ + 15) / 16};
    const int32_t last_page_len[] = {(length_ - 1) % 16 + 1};
    attention_->Plan({positions, qo_indptr, kv_indptr, pages, last_page_len}, *store_);

    Grid hidden(count, kHidden), normalized(count, kHidden), qkv(count, kQkvCols);
    Grid attended(count, kQueryCols), expanded(count, 2 * kHidden), logits(count, kVocab);
    const auto project = [&](NormKind kind, const Matrix& matrix, Grid& out) {
      backend_.RunFused(
          NormalizeOp{kind, 1e-5F, VectorOf(norm_), {}, hidden.rows(), normalized.rows()},
          {normalized.rows(), &matrix, {}, WriteMode::kOverwrite, out.rows()});
    };
    backend_.Run(EmbedOp{table_.get(), ids, WriteMode::kOverwrite, hidden.rows()});
    backend_.Run(ScaleOp{0.7F, hidden.rows(), WriteMode::kAdd, hidden.rows()});
    project(NormKind::kRms, *qkv_, qkv);
    attention_->RotateAndStore(0, qkv.rows());
    attention_->Attend(0, /*window=*/75, qkv.rows().Columns(0, kQueryCols), attended.rows());
    backend_.Run(MatMulOp{attended.rows(), out_.get(), {}, WriteMode::kAdd, hidden.rows()});
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      project(NormKind::kLayer, *gate_up_, expanded);
      const Rows gate = expanded.rows().Columns(0, kHidden);
      backend_.RunFused(ActivateOp{activation, gate, expanded.rows().Columns(kHidden, kHidden)},
                        {gate, down_.get(), VectorOf(norm_), WriteMode::kAdd, hidden.rows()});
    }
    project(NormKind::kRms, *table_, logits);
    backend_.Run(SoftCapOp{4, logits.rows()});

    std::vector<float> results = attended.Values();
    for (const float logit : logits.Values()) results.push_back(logit);
    return results;
  }

 private:
  std::vector<float> Values(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random_()) * 0x1p-31F - 1;
    return values;
  }

  std::unique_ptr<Matrix> Pack(int num_rows, int num_cols) {
    std::vector<float> values = Values(num_rows * num_cols);
    for (int i = 0; i < std::ssize(values); ++i) {
      if (i % 3 == 0 || i / num_cols == kQueryCols + kDim) values[i] *= shrink_;
    }
    const std::vector<std::byte> stored = Encode(values, weights_.dtype);
    const HostMatrix parts[] = {{stored.data(), weights_.dtype, num_rows, num_cols}};
    if (weights_.format == WeightFormat::kAsStored) return backend_.PackMatrix(parts);
    return QuantizeOn(backend_, parts, weights_.format);
  }

  Backend& backend_;
  const WeightType weights_;
  const float shrink_;
  std::mt19937 random_{1};
  const std::unique_ptr<Matrix> table_, qkv_, out_, gate_up_, down_;
  const std::vector<float> norm_;
  const std::unique_ptr<KvStore> store_;
  const std::unique_ptr<Attention> attention_;
  int length_ = 0;
};

// Runs a prompt in chunks and then a decode step: with plain weights, and with denormal ones.
std::vector<float> RunSmallDecoder(Backend& backend, WeightType weights, DType kv_dtype) {
  std::vector<float> results;
  for (const float shrink : {1.0F, 0x1p-127F}) {
    SmallDecoder decoder(backend, weights, kv_dtype, shrink);
    for (const int count : {67, 2, 15, 1}) {
      for (const float value : decoder.Step(count)) results.push_back(value);
    }
  }
  return results;
}

uint64_t DigestOf(std::span<const float> values) {
  uint64_t digest = 0;
  for (const float value : values) digest = digest * 1'000'003 + std::bit_cast<uint32_t>(value);
  return digest;
}

std::vector<std::unique_ptr<Backend>> EveryTarget(DType activations) {
  std::vector<std::unique_ptr<Backend>> backends;
  for (const std::string& target : CpuTargets()) {
    backends.push_back(CreateCpuBackend({.target = target, .activations = activations}).backend);
  }
  return backends;
}

class EqualBitsTest : public testing::TestWithParam<DType> {};

TEST_P(EqualBitsTest, TargetsOfOneNumericsNameAgreeForEveryWeightAndKvType) {
  const std::vector<std::unique_ptr<Backend>> backends = EveryTarget(GetParam());
  for (const WeightType weights : {WeightType{DType::kF32},
                                   {DType::kF16},
                                   {DType::kBF16},
                                   {DType::kF32, WeightFormat::kInt8},
                                   {DType::kF32, WeightFormat::kInt4}}) {
    for (const DType kv_dtype : kKvDTypes) {
      const std::string types =
          "weights " + weights.name() + " kv " + std::string(NameOf(kv_dtype));
      std::map<std::string, std::vector<float>> by_numerics;
      for (const std::unique_ptr<Backend>& backend : backends) {
        const std::vector<float> results = RunSmallDecoder(*backend, weights, kv_dtype);
        const auto [first, is_new] = by_numerics.emplace(backend->numerics(), results);
        EXPECT_TRUE(SameBits(results, first->second)) << backend->name() << ", " << types;
        if (is_new) {
          std::cout << "digest " << first->first << " " << types << " " << DigestOf(results)
                    << "\n";
        }
      }
    }
  }
}

TEST_P(EqualBitsTest, TargetsOfOneNumericsNameAgreeForEveryEncodingOfACheckpoint) {
  constexpr int kOutputs = 85, kInputs = 300;
  const std::vector<std::unique_ptr<Backend>> backends = EveryTarget(GetParam());
  std::mt19937 random(1);
  std::vector<float> values(21 * kInputs);
  for (float& value : values) value = static_cast<float>(random()) * 0x1p-31F - 1;
  for (const auto& [name, encoding] : kExampleEncodings) {
    const NoiseWeights weights(encoding, kOutputs, kInputs);
    std::map<std::string, std::vector<float>> by_numerics;
    for (const std::unique_ptr<Backend>& backend : backends) {
      Grid x(21, kInputs, values), out(21, kOutputs);
      backend->Run(MatMulOp{.x = x.rows(),
                            .weights = backend->PackQuantized(weights.view()).get(),
                            .out = out.rows()});
      const auto [first, is_new] = by_numerics.emplace(backend->numerics(), out.Values());
      EXPECT_TRUE(SameBits(out.Values(), first->second)) << backend->name() << ", " << name;
      if (is_new) {
        std::cout << "digest " << first->first << " " << name << " " << DigestOf(out.Values())
                  << "\n";
      }
    }
  }
}

// Runs a prompt, and then tokens that write nothing while the state decays by 2^-200 or more.
// Returns all their outputs, followed by the last state.
std::vector<float> RunFadingRecurrence(Backend& backend) {
  constexpr int kPrompt = 10, kLength = 310;
  RecurrentLayer layer(backend, RecurrentShapeOf(1, 3, 22, 45));
  layer.log_rate = {-1, 0, 3};
  layer.decay_bias = {0, 0, 0};
  std::vector<float> tokens = layer.Tokens(kLength);
  for (int t = kPrompt; t < kLength; ++t) {
    float* const gates = &tokens[t * layer.token_floats() + layer.shape.num_channels];
    std::fill_n(gates, 3, -1000.0F);
    std::fill_n(gates + 3, 3, 1.0F);
  }
  std::vector<float> results = layer.Run({{{tokens, kNoState, 0}}});
  for (const float element : layer.State(0)) results.push_back(element);
  return results;
}

TEST_P(EqualBitsTest, TargetsOfOneNumericsNameAgreeOnARecurrenceThatNeverFadesToDenormals) {
  std::map<std::string, std::vector<float>> by_numerics;
  for (const std::unique_ptr<Backend>& backend : EveryTarget(GetParam())) {
    const std::vector<float> results = RunFadingRecurrence(*backend);
    const auto [first, is_new] = by_numerics.emplace(backend->numerics(), results);
    EXPECT_TRUE(SameBits(results, first->second)) << backend->name();
    EXPECT_EQ(std::ranges::count(results, FP_SUBNORMAL, [](float x) { return std::fpclassify(x); }),
              0);
    if (is_new)
      std::cout << "digest " << first->first << " recurrence " << DigestOf(results) << "\n";
  }
}

TEST_P(EqualBitsTest, OnlySsse3AndAmxsBf16HaveNumericsOfTheirOwn) {
  const std::string type(NameOf(GetParam()));
  for (const std::unique_ptr<Backend>& backend : EveryTarget(GetParam())) {
    std::string family = "cpu-";
    if (backend->name() == "cpu-ssse3") family = "cpu-ssse3-";
    if (backend->name() == "cpu-amx_bf16" && type == "bf16") family = "cpu-amx-";
    EXPECT_EQ(backend->numerics(), family + type);
  }
}

INSTANTIATE_TEST_SUITE_P(, EqualBitsTest, testing::Values(DType::kF32, DType::kBF16),
                         [](const auto& test) { return std::string(NameOf(test.param)); });

// Calibration relies on this. A product of two bf16 values is exact, fused or not.
TEST(AllBf16Test, EvenSsse3Agrees) {
  const std::vector<std::unique_ptr<Backend>> backends = EveryTarget(DType::kBF16);
  EXPECT_TRUE(SameBits(RunSmallDecoder(*backends.back(), {DType::kBF16}, DType::kBF16),
                       RunSmallDecoder(*backends.front(), {DType::kBF16}, DType::kBF16)));
}

// Calibration relies on this too.
TEST(AllBf16Test, QuantizedProductsAndRecurrencesAgreeOnSsse3IfItEmulatesFma) {
  const CpuOptions best = {.activations = DType::kBF16};
  const CpuOptions least = {
      .target = CpuTargets().back(), .activations = DType::kBF16, .emulates_fma = true};
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kInt4}) {
    const WeightType weights = {DType::kF32, format};
    EXPECT_TRUE(SameBits(RunSmallDecoder(*CreateCpuBackend(least).backend, weights, DType::kBF16),
                         RunSmallDecoder(*CreateCpuBackend(best).backend, weights, DType::kBF16)));
  }
  EXPECT_TRUE(SameBits(RunFadingRecurrence(*CreateCpuBackend(least).backend),
                       RunFadingRecurrence(*CreateCpuBackend(best).backend)));
}

// Multiplying by the identity shows each input as the product took it.
TEST(AllBf16Test, InputsAreRoundedToNearestEvenAndTinyOnesToZero) {
  const float odd_nan = std::bit_cast<float>(0x7FFFFFFF);
  const std::vector<float> inputs = {0x1.01p0F,   0x1.03p0F, -0x1.01001p0F, 0x1p-50F,
                                     0x1.fcp-51F, 0x1p-140F, odd_nan};
  const std::vector<float> expected = {1, 0x1.04p0F, -0x1.02p0F, 0x1p-50F, 0, 0};
  const std::vector<std::byte> one = Encode(std::vector<float>{1}, DType::kBF16);
  const HostMatrix parts[] = {{one.data(), DType::kBF16, 1, 1}};
  for (const std::unique_ptr<Backend>& backend : EveryTarget(DType::kBF16)) {
    Grid x(7, 1, inputs), out(7, 1);
    backend->Run(MatMulOp{
        x.rows(), backend->PackMatrix(parts).get(), {}, WriteMode::kOverwrite, out.rows()});
    const std::vector<float> results = out.Values();
    EXPECT_TRUE(SameBits(std::span(results).first(6), expected)) << backend->name();
    EXPECT_TRUE(std::isnan(results.back())) << backend->name();
  }
}

}  // namespace
}  // namespace kvrelay
