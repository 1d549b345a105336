// How many pages a worker gives its KV pool.
#include "common/worker/draft_model.h"
#include "common/worker/memory.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

TEST(PoolSizeTest, ThePoolIsSizedFromTheContainersMemory) {
  const ModelInfo model{.max_context = 1 << 20,
                        .num_layers = 2,
                        .num_kv_heads = 4,
                        .head_dim = 128,
                        .weight_bytes = 1 << 30};  // a page takes 64 KiB
  WorkerOptions options{.resources = {.num_cpus = 2, .memory_bytes = int64_t{2} << 30}};
  EXPECT_EQ(SizeKvPool(options, model)->num_pages, 4096);
  options.resources.memory_bytes = 1 << 29;
  EXPECT_THAT(SizeKvPool(options, model), FailsWith("memory limit"));
  options.kv_memory_bytes = 1 << 20;
  EXPECT_EQ(SizeKvPool(options, model)->num_pages, 16);
}

TEST(PoolSizeTest, ADraftModelsPagesLieWhollyOnTheGpuOfASplitModel) {
  // A page of a layer takes 32 KiB, so the GPU has 96 KiB of each 192.
  const ModelInfo model{.max_context = 1 << 20,
                        .num_layers = 4,
                        .num_kv_heads = 4,
                        .head_dim = 128,
                        .split = {.num_host_layers = 3}};
  const ModelInfo draft{.num_layers = 2, .num_kv_heads = 4, .head_dim = 128};
  const DeviceMemoryUse gpu{.total = int64_t{8} << 30, .free = int64_t{8} << 30};
  WorkerOptions options;
  options.gpu_memory.size_bytes = 100 << 20;
  options.kv_memory_bytes = 150 << 20;
  EXPECT_EQ(SizeKvPool(options, model, &draft, gpu)->num_pages, 800);
  options.kv_memory_bytes = 210 << 20;
  EXPECT_THAT(SizeKvPool(options, model, &draft, gpu), FailsWith("for the KV pool"));
}

// A page takes 32 KiB, and the state of the first layer as much as 32 pages.
ModelInfo SmallHybrid() {
  return {.max_context = 160,
          .num_layers = 2,
          .layer_shapes = {{.recurrent = {16, 128, 128}}, {4, 128}}};
}

TEST(PoolSizeTest, AHybridsPoolHasAStateForEachSequenceAndAtLeastOne) {
  WorkerOptions options{.resources = {.num_cpus = 2, .memory_bytes = int64_t{2} << 30}};
  options.engine.budget.max_batch = 3;
  EXPECT_EQ(SizeKvPool(options, SmallHybrid())->num_pages, 3 * (10 + 32));
  options.kv_memory_bytes = 1 << 20;
  EXPECT_THAT(SizeKvPool(options, SmallHybrid()), FailsWith("one sequence's recurrent state"));
  options.kv_memory_bytes = 33 << 15;
  EXPECT_EQ(SizeKvPool(options, SmallHybrid())->num_pages, 33);
}

TEST(PoolSizeTest, AGpuThatHasOnlyRecurrentLayersBoundsThePoolByItsStates) {
  ModelInfo model = SmallHybrid();
  std::swap(model.layer_shapes[0], model.layer_shapes[1]);
  model.split.num_host_layers = 1;
  const DeviceMemoryUse gpu{.total = int64_t{8} << 30, .free = int64_t{8} << 30};
  WorkerOptions options;
  options.gpu_memory.size_bytes = 100 << 20;
  options.kv_memory_bytes = 80 << 20;
  EXPECT_EQ(SizeKvPool(options, model, nullptr, gpu)->num_pages, 80 * 32);
  options.kv_memory_bytes = 100 << 20;
  EXPECT_THAT(SizeKvPool(options, model, nullptr, gpu), FailsWith("for the KV pool"));
}

TEST(PoolSizeTest, ASplitToFitKeepsLayersWithTheKvThatTheyRead) {
  // Its last two layers read the KV of the two before them.
  StoredModel model = OpenModel(DataPath("models/gemma4_text"), {}).value();
  std::ranges::fill(model.sizes.layer_bytes, int64_t{1} << 30);
  const DeviceMemoryUse gpu{.total = int64_t{80} << 30, .free = int64_t{80} << 30};
  std::vector<int> num_host_layers;
  for (const int64_t num_that_fit : {6, 5, 4, 3, 1}) {
    WorkerOptions options;
    options.gpu_memory.size_bytes = (num_that_fit << 30) + (1 << 29);
    num_host_layers.push_back(SplitToFit(options, model, nullptr, gpu).num_host_layers);
  }
  EXPECT_THAT(num_host_layers, ::testing::ElementsAre(0, 1, 2, 6, 6));
}

TEST(DraftModelTest, AHybridIsRefused) {
  const StoredModel model = OpenModel(DataPath("models/llama"), {}).value();
  WorkerOptions options;
  options.draft_model = DataPath("models/qwen3_5");
  EXPECT_THAT(OpenDraftModel(options, model).status(),
              FailsWith("--draft-model: it has recurrent layers"));
}

}  // namespace
}  // namespace kvrelay::test
