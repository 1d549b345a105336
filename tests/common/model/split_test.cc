// decoder_test.cc holds the unsplit model to transformers; these hold the split one to that.
#include <gmock/gmock.h>

#include "kernels/cpu/cpu_backend.h"
#include "tests/common/model/faulty_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/support/expected_logits.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(SplitTest, EverySplitOfEveryCheckpointGivesTheUnsplitLogits) {
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  const std::unique_ptr<Backend> twin = CreateCpuBackend({}).backend;
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("models"))) {
    const std::string name = entry.path().filename();
    const std::unique_ptr<Model> whole = LoadSplit(name, *cpu, {});
    const std::vector<float> expected = SplitStory(*whole, *cpu).Run();
    // The next test has the other splits of gemma4_text.
    const int end = name == "gemma4_text" ? 3 : whole->info().num_layers;
    for (int count = 1; count < end; ++count) {
      SCOPED_TRACE(Cat(name, " with ", count, " layers on the host"));
      const std::unique_ptr<Model> alike = LoadSplit(name, *cpu, {twin.get(), count});
      EXPECT_EQ(SplitStory(*alike, *cpu).Run(), expected);
      EXPECT_EQ(alike->info().fingerprint, whole->info().fingerprint);
      // Neither of these can use the other's matrices or store.
      const std::unique_ptr<Model> unlike = LoadSplit(name, *cpu, {reference.get(), count});
      EXPECT_LT(LargestDifference(SplitStory(*unlike, *cpu).Run(), expected), kLogitTolerance);
    }
  }
}

TEST(SplitTest, ASplitThatWouldPartALayerFromTheKvThatItReadsIsRefused) {
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  // Of its six layers, the last two read the KV of the two before them.
  const std::filesystem::path folder = DataPath("models/gemma4_text");
  for (const int count : {3, 4, 5}) {
    EXPECT_THAT(LoadModel(folder, *cpu, {}, {cpu.get(), count}).status(),
                FailsWith("KV of layer 2, so they must be on one device with it; set --gpu-layers "
                          "to 0, or to 4 or more"));
  }
  EXPECT_OK(LoadModel(folder, *cpu, {}, {cpu.get(), 6}).status());
}

TEST(SplitTest, ExpertsOnTheHostGiveTheUnsplitLogitsAndCountAsItsWeights) {
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  const std::unique_ptr<Backend> twin = CreateCpuBackend({}).backend;
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  for (const char* name : {"qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4"}) {
    const std::vector<float> expected = SplitStory(*LoadSplit(name, *cpu, {}), *cpu).Run();
    for (const auto& [num_layers, num_expert_layers] : {std::pair(0, 1), {0, 2}, {1, 2}}) {
      SCOPED_TRACE(Cat(name, " with ", num_layers, " and ", num_expert_layers));
      const auto alike = LoadSplit(name, *cpu, {twin.get(), num_layers, num_expert_layers});
      EXPECT_EQ(SplitStory(*alike, *cpu).Run(), expected);
      const auto unlike = LoadSplit(name, *cpu, {reference.get(), num_layers, num_expert_layers});
      EXPECT_LT(LargestDifference(SplitStory(*unlike, *cpu).Run(), expected), kLogitTolerance);
    }
  }
  // Five experts of 24 by 32, in bf16 with f32 biases.
  constexpr int kExpertBytes = 5 * (3 * 24 * 32 * 2 + (2 * 24 + 32) * 4);
  const ModelSizes sizes = OpenModel(DataPath("models/gpt_oss"), {}).value().sizes;
  EXPECT_EQ(sizes.total_bytes() - sizes.BytesBeyond(0, 1), kExpertBytes);
}

TEST(SplitTest, BothPartsOfAStoreTakeAndReturnAPagesMemory) {
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  const KvGeometry geometry{3, 2, 16, 16, DType::kF16, {.num_extents = 2, .extent_pages = 4}};
  const std::unique_ptr<KvStore> store = CreateKvStore(*cpu, {cpu.get(), 1}, geometry, 4);
  const KvStore &front = *store->PartOf(0).first, &back = *store->PartOf(1).first;
  EXPECT_EQ(store->geometry().PageBytes(), geometry.PageBytes());
  EXPECT_EQ(back.geometry().layout.num_extents, 2);

  const auto both_have_memory = [&] {
    return front.committed_bytes() > 0 && back.committed_bytes() > 0;
  };
  ASSERT_TRUE(store->Commit(7));
  EXPECT_TRUE(both_have_memory());
  EXPECT_EQ(store->committed_bytes(), front.committed_bytes() + back.committed_bytes());
  store->Discard(std::vector<PageId>{7});
  EXPECT_EQ(store->committed_bytes(), 0);
  store->Prepare(1);
  EXPECT_TRUE(Eventually(both_have_memory));
}

TEST(SplitTest, InfoSaysWhereTheWeightsAre) {
  FaultyBackend host;
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  const LoadOptions int8{.weights = WeightFormat::kInt8};
  // In blocks of 16 outputs by 32 inputs, each of 544 bytes, and floats.
  constexpr int kTable = 512 / 16 * 544, kNorm = 32 * 4;
  constexpr int kLayer = (128 / 16 + 2 * 2 + 80 / 16 + 2 * 2) * 544 + 2 * kNorm;

  const ModelInfo whole = LoadSplit("llama", *backend, {}, int8)->info();
  EXPECT_THAT(whole.placement,
              ElementsAre(FieldsAre(backend->name(), false, 0, 2, 2 * (kTable + kLayer) + kNorm)));
  EXPECT_GT(whole.load_seconds, 0);

  const std::unique_ptr<Backend> twin = CreateCpuBackend({}).backend;
  EXPECT_THAT(LoadSplit("llama", *backend, {twin.get(), 1}, int8)->info().placement,
              ElementsAre(FieldsAre(twin->name(), false, 0, 1, kTable + kLayer),
                          FieldsAre(backend->name(), false, 1, 1, kLayer + kNorm + kTable)));
  EXPECT_THAT(LoadSplit("llama", *backend, {&host, 2})->info().placement,
              ElementsAre(FieldsAre("faulty", false, 0, 2, ::testing::Gt(0))));
}

ModelSizes SizesOf(std::string_view name, WeightFormat format) {
  return OpenModel(DataPath("models") / name, {format}).value().sizes;
}

TEST(SplitTest, SizesAreKnownBeforeAnyWeightIsLoaded) {
  constexpr int kLayer = 2 * (32 * (64 + 32 + 32 + 64) + 3 * 32 * 40) + 2 * 32 * 4;
  EXPECT_THAT(SizesOf("llama", WeightFormat::kAsStored),
              FieldsAre(2 * 512 * 32, 2 * 512 * 32 + 32 * 4, ElementsAre(kLayer, kLayer),
                        ElementsAre(0, 0)));
  EXPECT_EQ(SizesOf("llama", WeightFormat::kInt4).input_bytes, 512 * 32 * 8.5 / 8);
  // A tied table stays with the head.
  EXPECT_THAT(SizesOf("qwen2", WeightFormat::kAsStored),
              FieldsAre(0, 4 * 67 * 32 + 32 * 4, ::testing::SizeIs(3), ::testing::Each(0)));
}

TEST(SplitTest, TheBackEndThatRanOutOfMemoryIsNamed) {
  FaultyBackend host;
  host.num_matrices_that_fit = 2;
  EXPECT_THAT(
      LoadModel(DataPath("models/llama"), *CreateReferenceBackend(), {}, {&host, 1}).status(),
      StatusIs(absl::StatusCode::kResourceExhausted, "memory of faulty"));
}

}  // namespace
}  // namespace kvrelay::test
