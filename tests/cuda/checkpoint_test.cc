// Whole models on the CUDA back end, against transformers.
#include <gtest/gtest.h>

#include "kernels/cuda/cuda_backend.h"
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

TEST(QuantizedGpuTest, EveryEncodingAgreesWithTransformers) {
  const CudaBackendResult cuda = CreateCudaBackend(0);
  if (!cuda.is_gpu_present) GTEST_SKIP() << cuda.problem;
  ASSERT_NE(cuda.backend, nullptr) << cuda.problem;
  for (const char* name : kQuantizedCheckpoints) {
    const QuantizedCheckpoint checkpoint(name);
    ExpectedLogits expected = checkpoint.expected;
    expected.Truncate(17);
    EXPECT_LT(expected.ErrorOf(expected.Feed(*cuda.backend, {.chunk_size = 16, .records = true})),
              checkpoint.tolerance())
        << name;
  }
}

}  // namespace
}  // namespace kvrelay::test
