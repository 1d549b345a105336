// Whole models on the CUDA back end, against transformers.
#include <gtest/gtest.h>

#include <deque>

#include "kernels/cuda/cuda_backend.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"
#include "tests/support/quantized_checkpoints.h"

namespace kvrelay::test {
namespace {

// The device rounds a product's inputs to the type of its weights, which would hide small faults.
void WidenWeights(const CheckpointCopy& copy) {
  std::deque<std::vector<float>> held;
  copy.EditTensors([&](Tensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      const DType dtype = *tensor.FloatType();
      std::vector<float>& values = held.emplace_back(tensor.bytes.size() / SizeOf(dtype));
      Convert(tensor.bytes.data(), dtype, values.data(), DType::kF32, values.size());
      tensor.dtype = "F32";
      tensor.bytes = {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
    }
  });
}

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
