// Models that are cut among GPUs, against transformers and against one CPU.
#include <gmock/gmock.h>

#include <set>

#include "common/model/load.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/placed_decoder.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/cuda/bf16_tolerance.h"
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

TEST(TensorParallelTest, TwoRanksThatSumInBf16StayCloseToTransformers) {
  const Ranks ranks(2);
  if (!ranks.is_usable()) return;
  for (const char* name : {"gemma2", "phi3", "granite", "qwen3_moe", "qwen3_5_moe"}) {
    ExpectedLogits expected(DataPath("models") / name);
    expected.Truncate(34);
    const Feeding feeding{.chunk_size = 32, .records = true, .split = ranks.split()};
    EXPECT_LT(expected.ErrorOf(expected.Feed(ranks.first(), feeding)), kBf16LogitTolerance) << name;
  }
}

// Stands for the other ranks, and adds nothing.
struct TypeRecorder final : Collectives {
  void AllReduce(Rows x) override { summed_types.insert(x.dtype); }
  void Broadcast(Rows /*x*/) override {}

  std::set<DType> summed_types;
};

TEST(TensorParallelTest, BranchesAreSummedInBf16OnlyIfTheWeightsAreBf16) {
  const Ranks ranks(1);
  if (!ranks.is_usable()) return;
  Backend& gpu = ranks.first();
  // The weights of mistral are f16.
  const std::pair<const char*, DType> cases[] = {{"phi3", DType::kBF16},
                                                 {"qwen3_5_moe", DType::kBF16},
                                                 {"gemma4", DType::kBF16},
                                                 {"mistral", DType::kF32},
                                                 {"gpt2", DType::kF32}};
  for (const auto& [name, dtype] : cases) {
    const StoredModel stored = OpenModel(DataPath("models") / name, {}).value();
    const auto on_gpu = [&](const WeightRequest& /*request*/) -> Backend& { return gpu; };
    TypeRecorder recorder;
    const auto model = PlaceRank(
        LoadDecoder(stored.config, *stored.weights, {}, on_gpu).value().decoder, gpu, recorder);
    const KvGeometry geometry = model->info().Geometry(16, DType::kBF16);
    const auto store = CreateKvStore(gpu, {}, geometry, 1 + geometry.PagesPerState());
    const Token token = 7;
    const PageId page = 0;
    Batch batch(geometry.page_size);
    batch.Add({&token, 1}, /*num_past=*/0, {&page, 1}, /*wants_logits=*/true);
    batch.AddStateRun({.num_rows = 1, .to = 0});
    model->Forward(batch, *store, [](int) {});
    EXPECT_THAT(recorder.summed_types, testing::ElementsAre(dtype)) << name;
  }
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

TEST(TensorParallelTest, APromptThatIsSharedByLayersGivesTheLogitsOfAWholePass) {
  const Ranks ranks(2);
  if (!ranks.is_usable()) return;
  const auto model = LoadModel(SourcePath("models/tiny"), ranks.first(), {}, ranks.split()).value();
  model->Reserve({.num_rows = 4, .num_sequences = 1, .num_pages = 1});
  const auto store =
      CreateKvStore(ranks.first(), ranks.split(), model->info().Geometry(16, DType::kBF16), 2);
  std::vector<int> stored;
  const auto run = [&](std::vector<Token> tokens, PageId page, LayerRange layers,
                       std::span<float> residuals) {
    Batch batch(16);
    batch.Add(tokens, 0, {&page, 1}, /*wants_logits=*/layers.has_last());
    batch.SetLayers(layers, residuals);
    const Rows logits = model->Forward(batch, *store, [&](int layer) { stored.push_back(layer); });
    const std::span<const float> values = model->Download(logits);
    return std::vector(values.begin(), values.end());
  };
  const std::vector<Token> prompt = {3, 14, 15, 9};
  std::vector<float> residuals(prompt.size() * model->info().hidden_size);
  run(prompt, 0, {0, 2}, residuals);
  run({2, 7, 18, 28}, 1, {}, {});  // No rank still has the first part's residual stream.
  const std::vector<float> in_parts = run(prompt, 0, {2}, residuals);
  EXPECT_EQ(LargestDifference(in_parts, run(prompt, 1, {}, {})), 0);
  EXPECT_THAT(stored, testing::ElementsAre(0, 1, 0, 1, 2, 2, 0, 1, 2));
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
