// Models that are cut among GPUs, against transformers and against one CPU.
#include <gmock/gmock.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/cuda/communicators.h"
#include "tests/cuda/widen_weights.h"
#include "tests/support/quantized_checkpoints.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// The first GPUs, as the ranks of one model.
class Ranks {
 public:
  // If it cannot have them, the test is marked as skipped, and must return.
  explicit Ranks(int count) {
    if (CountGpus() < count) {
      [&] { GTEST_SKIP() << "there are fewer than " << count << " GPUs"; }();
      return;
    }
    for (int device = 0; device < count; ++device)
      gpus_.push_back(CreateCudaBackend(device).backend);
    is_usable_ = LoadLinksOrSkip(first()) != nullptr;
  }

  bool is_usable() const { return is_usable_; }
  Backend& first() const { return *gpus_.front(); }
  ModelSplit split() const {
    ModelSplit split;
    for (const auto& gpu : std::span(gpus_).subspan(1)) split.other_ranks.push_back(gpu.get());
    return split;
  }

 private:
  std::vector<std::unique_ptr<Backend>> gpus_;
  bool is_usable_ = false;
};

// Between them, these have every kind of module, and fewer KV heads than ranks.
void ExpectTransformersLogits(int num_ranks, std::initializer_list<const char*> names) {
  const Ranks ranks(num_ranks);
  if (!ranks.is_usable()) return;
  for (const char* name : names) {
    const CheckpointCopy copy(name);
    WidenWeights(copy);
    ExpectedLogits expected(copy.path());
    expected.Truncate(18);
    const Feeding feeding{.chunk_size = 16, .records = true, .split = ranks.split()};
    EXPECT_LT(expected.ErrorOf(expected.Feed(ranks.first(), feeding)), kLogitTolerance) << name;
  }
}

TEST(TensorParallelTest, TwoRanksAgreeWithTransformers) {
  ExpectTransformersLogits(2, {"gemma2", "phi3", "phi_normed", "stablelm", "granite", "qwen3_moe",
                               "qwen3_5_moe", "gemma4_text"});
}

TEST(TensorParallelTest, FourRanksAgreeWithTransformers) {
  ExpectTransformersLogits(
      4, {"llama_biased", "gpt2_unscaled", "stablelm_parallel", "mixtral", "gpt_oss", "gemma4"});
}

TEST(TensorParallelTest, QuantisedCheckpointsAgreeWithTransformers) {
  const Ranks ranks(2);
  if (!ranks.is_usable()) return;
  for (const char* name : {"awq", "gptq", "compressed_int8", "fp8_tensor", "fp8_block"}) {
    const QuantizedCheckpoint checkpoint(name);
    ExpectedLogits expected = checkpoint.expected;
    expected.Truncate(17);
    const Feeding feeding{.chunk_size = 16, .records = true, .split = ranks.split()};
    EXPECT_LT(expected.ErrorOf(expected.Feed(ranks.first(), feeding)), checkpoint.tolerance())
        << name;
  }
}

TEST(TensorParallelTest, ForksHandOffsTreesAndEditsGiveTheCpusLogits) {
  const Ranks ranks(2);
  if (!ranks.is_usable()) return;
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({.activations = DType::kF32}).backend;
  for (const char* name : {"qwen2", "gemma3_text", "qwen3_5_text", "gemma4"}) {
    const CheckpointCopy copy(name);
    WidenWeights(copy);
    const auto whole = LoadModel(copy.path(), *cpu).value();
    const auto cut = LoadModel(copy.path(), ranks.first(), {}, ranks.split()).value();
    EXPECT_LT(
        LargestDifference(SplitStory(*cut, ranks.first()).Run(), SplitStory(*whole, *cpu).Run()),
        kLogitTolerance)
        << name;
    EXPECT_EQ(cut->info().fingerprint, whole->info().fingerprint) << name;
  }
}

TEST(TensorParallelTest, ARankHoldsOnlyItsShardOfTheWeights) {
  const Ranks ranks(4);
  if (!ranks.is_usable()) return;
  Backend& last = *ranks.split().other_ranks.back();
  const int64_t before = last.accelerator()->memory().ours;
  const auto model = LoadModel(SourcePath("models/tiny"), ranks.first(), {}, ranks.split()).value();
  // In bf16, three layers each have one head of queries, keys, values and results, 64 of the MLP's
  // 256 units in three matrices, and two norms in f32. RoPE has 16 frequencies.
  EXPECT_EQ(last.accelerator()->memory().ours - before,
            3 * (2 * 128 * (4 * 32 + 3 * 64) + 2 * 4 * 128) + 4 * 16);
}

}  // namespace
}  // namespace kvrelay::test
