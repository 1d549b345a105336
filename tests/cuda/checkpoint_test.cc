// Whole models on the CUDA back end, against transformers.
#include <gtest/gtest.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/cuda/bf16_tolerance.h"
#include "tests/cuda/widen_weights.h"
#include "tests/support/expected_logits.h"
#include "tests/support/quantized_checkpoints.h"

namespace kvrelay::test {
namespace {

using CheckpointTest = ::testing::TestWithParam<const char*>;

INSTANTIATE_TEST_SUITE_P(, CheckpointTest,
                         ::testing::Values("gemma", "gemma2", "gemma3_text", "phi", "phi3",
                                           "rope_longrope", "stablelm_parallel", "granite",
                                           "smollm3", "olmo2", "ministral3", "qwen3_moe",
                                           "granitemoe", "gpt_oss", "qwen3_5", "qwen3_5_text",
                                           "qwen3_5_moe", "gemma4", "gemma4_text"),
                         [](const auto& test) { return test.param; });

// The emulation is slow, so edits take it to long positions, and not tokens.
TEST_P(CheckpointTest, ChunksRecordedStepsAndEditsAgreeWithTransformers) {
  const CheckpointCopy copy(GetParam());
  WidenWeights(copy);
  ExpectedLogits expected(copy.path());
  expected.Truncate(34);
  const CudaBackendResult cuda = CreateCudaBackend(0);
  if (!cuda.is_gpu_present) GTEST_SKIP() << cuda.problem;
  ASSERT_NE(cuda.backend, nullptr) << cuda.problem;
  EXPECT_LT(expected.ErrorOf(
                expected.Feed(*cuda.backend, {.chunk_size = 16, .records = true, .move_by = 211})),
            kLogitTolerance);
}

// Models whose weights are narrower than f32, and which therefore have 16-bit activations.
class QuantizedGpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!cuda_.is_gpu_present) GTEST_SKIP() << cuda_.problem;
    ASSERT_NE(cuda_.backend, nullptr) << cuda_.problem;
  }

  float ErrorOf(const char* name, const ModelSplit& split = {}) const {
    ExpectedLogits expected(DataPath("models") / name);
    expected.Truncate(34);
    return expected.ErrorOf(expected.Feed(*cuda_.backend, {.records = true, .split = split}));
  }

  const CudaBackendResult cuda_ = CreateCudaBackend(0);
  const std::unique_ptr<Backend> cpu_ = CreateCpuBackend({}).backend;
};

TEST_F(QuantizedGpuTest, DenseExpertAndHybridModelsInBf16StayCloseToTransformers) {
  for (const char* name : {"gemma2", "gemma3_text", "gemma4_text", "phi3", "stablelm_parallel",
                           "ministral3", "qwen3_moe", "granitemoe", "qwen3_5", "qwen3_5_moe"}) {
    EXPECT_LT(ErrorOf(name), kBf16LogitTolerance) << name;
  }
}

TEST_F(QuantizedGpuTest, ModelsInF16KeepItsThreeExtraBits) {
  for (const char* name : {"phi", "olmo2", "qwen3_5_text"}) {
    EXPECT_LT(ErrorOf(name), kBf16LogitTolerance / 8) << name;
  }
}

// No fixture declares them, so on a real GPU only this test reaches cuBLASLt.
TEST_F(QuantizedGpuTest, AModelWithFp8ActivationsStaysCloseToTransformers) {
  const QuantizedCheckpoint checkpoint("fp8_tensor");
  const CheckpointCopy copy("../quantized/fp8_tensor");
  copy.SetConfig(
      R"({"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}})");
  ExpectedLogits expected = checkpoint.expected.For(copy.path());
  expected.SkipLogits(20);  // The first chunk then has enough rows for cuBLASLt.
  EXPECT_LT(expected.ErrorOn(*cuda_.backend), checkpoint.tolerance());
}

TEST_F(QuantizedGpuTest, ExpertsOnTheHostWorkBesideBf16Activations) {
  EXPECT_LT(ErrorOf("qwen3_5_moe", {.host = cpu_.get(), .num_host_expert_layers = 1}),
            kBf16LogitTolerance);
}

// These two have router scores so close that rounding can change which experts are chosen.
TEST_F(QuantizedGpuTest, WithAllExpertsActiveGemma4AndGptOssStayCloseToTheCpu) {
  const CheckpointCopy gemma("gemma4"), gpt_oss("gpt_oss");
  Json config = ReadJsonObject(gemma.path() / "config.json").value();
  config["text_config"]["top_k_experts"] = config["text_config"]["num_experts"];
  gemma.SetConfig(config.dump());
  config = ReadJsonObject(gpt_oss.path() / "config.json").value();
  config["num_experts_per_tok"] = config["num_local_experts"];
  gpt_oss.SetConfig(config.dump());
  for (const CheckpointCopy* copy : {&gemma, &gpt_oss}) {
    ExpectedLogits run(copy->path());
    run.Truncate(34);
    EXPECT_LT(LargestDifference(run.Compute(*cuda_.backend), run.Compute(*cpu_)),
              kBf16LogitTolerance);
  }
}

TEST_F(QuantizedGpuTest, EveryEncodingAgreesWithTransformers) {
  for (const char* name : kQuantizedCheckpoints) {
    const QuantizedCheckpoint checkpoint(name);
    ExpectedLogits expected = checkpoint.expected;
    expected.Truncate(17);
    EXPECT_LT(expected.ErrorOf(expected.Feed(*cuda_.backend, {.chunk_size = 16, .records = true})),
              checkpoint.tolerance())
        << name;
  }
}

}  // namespace
}  // namespace kvrelay::test
