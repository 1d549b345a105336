// What a step allocates, replays and downloads on the emulated GPU, also in a split model.
#include <gtest/gtest.h>

#include "bench/engine_run.h"
#include "bench/random_model.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/cuda/emulation/device.h"

namespace kvrelay::test {
namespace {

TEST(StepTest, AStepAllocatesNothingAndInDecodeIsOneGraphWhoseLogitsStayOnTheDevice) {
  const auto backend = CreateCudaBackend(0).backend;
  const auto model = CreateRandomModel(TinyShape(), WeightFormat::kInt4, *backend);
  const EngineOptions options{.budget = {.max_batch = 3, .prefill_chunk = 70}};
  model->Reserve(options.LargestPass(model->info(), 16));
  const auto store = backend->CreateKvStore(model->info().Geometry(16, DType::kF16), 24);
  Engine engine(*model, *store, options);
  ASSERT_TRUE(engine.WarmUp().ok());

  const auto run = [&](int num_steps) {
    const emulation::Counts before = emulation::counts;
    EXPECT_TRUE(
        RunWorkload(engine, {.num_prompt_tokens = 50, .num_new_tokens = num_steps, .batch_size = 3})
            .ok());
    EXPECT_EQ(emulation::counts.num_allocations, before.num_allocations);
    EXPECT_EQ(emulation::counts.num_graph_launches - before.num_graph_launches, num_steps);
    EXPECT_LT(emulation::counts.downloaded_bytes - before.downloaded_bytes,
              (num_steps + 1) * 3 * 200);
    return emulation::counts.num_kernels_run - before.num_kernels_run;
  };
  // Beside the graph: RoPE's table, the embeddings and the sampler.
  EXPECT_EQ(run(10) - run(0), 10 * 3);
  const int64_t num_allocations = emulation::counts.num_allocations;
  model->Embed(std::vector<Token>(Model::kMaxEmbeddedTokens));
  EXPECT_EQ(emulation::counts.num_allocations, num_allocations);
}

TEST(StepTest, WithOverlapTheHostNeverWaitsForAnIdleDeviceInSteadyDecode) {
  const auto backend = CreateCudaBackend(0).backend;
  const auto model = CreateRandomModel(TinyShape(), WeightFormat::kAsStored, *backend);
  EngineOptions options{.budget = {.max_batch = 3, .prefill_chunk = 70}};
  model->Reserve(options.LargestPass(model->info(), 16));
  const auto store = backend->CreateKvStore(model->info().Geometry(16, DType::kF16), 24);
  for (const bool overlaps : {false, true}) {
    options.overlaps = overlaps;
    Engine engine(*model, *store, options);
    ASSERT_TRUE(engine.WarmUp().ok());
    const auto count_drains = [&](int num_steps) {
      const emulation::Counts before = emulation::counts;
      EXPECT_TRUE(
          RunWorkload(engine,
                      {.num_prompt_tokens = 10, .num_new_tokens = num_steps, .batch_size = 3})
              .ok());
      EXPECT_EQ(emulation::counts.num_allocations, before.num_allocations);
      return emulation::counts.num_drains - before.num_drains;
    };
    EXPECT_EQ(count_drains(22) - count_drains(2), overlaps ? 0 : 20);
  }
}

TEST(StepTest, ALayerHasNoKernelThatOnlyConvertsActivations) {
  for (const WeightFormat format : {WeightFormat::kAsStored, WeightFormat::kInt4}) {
    const auto backend = CreateCudaBackend(0).backend;
    const auto count_kernels = [&](int num_layers) {
      DecoderConfig config = TinyShape();
      config.layers.resize(num_layers);
      const auto model = CreateRandomModel(config, format, *backend);
      const auto store = backend->CreateKvStore(model->info().Geometry(16, DType::kBF16), 1);
      const Token token = 7;
      const PageId page = 0;
      Batch batch(16);
      batch.Add({&token, 1}, /*num_past=*/0, {&page, 1}, /*wants_logits=*/true);
      backend->Finish();
      const int64_t before = emulation::counts.num_kernels_run;
      model->Forward(batch, *store, [](int) {});
      return emulation::counts.num_kernels_run - before;
    };
    // Two norms, four products, RoPE, attention and the gated activation.
    EXPECT_EQ(count_kernels(2) - count_kernels(1), 9) << NameOf(format);
  }
}

TEST(StepTest, ASplitModelGivesTheCpusLogitsAndStillReplaysItsDecodeSteps) {
  // The GPU rounds activations to the type of the weights, which for the first two is f32.
  const std::pair<const char*, float> cases[] = {{"qwen2", 1e-3F},        {"gpt2", 1e-3F},
                                                 {"mistral", 0.02F},      {"gemma3_text", 0.1F},
                                                 {"qwen3_5_text", 0.05F}, {"gemma4_text", 0.2F}};
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  for (const auto& [name, tolerance] : cases) {
    const std::unique_ptr<Model> whole = LoadSplit(name, *cpu, {});
    const std::vector<float> expected = SplitStory(*whole, *cpu).Run();
    const DecoderConfig config = ReadDecoderConfig(DataPath("models") / name).value();
    for (int count = 1; count < config.num_layers() && config.CanSplitAt(count); ++count) {
      SCOPED_TRACE(testing::Message() << name << " with " << count << " layers on the CPU");
      const std::unique_ptr<Backend> gpu = CreateCudaBackend(0).backend;
      const std::unique_ptr<Model> split = LoadSplit(name, *gpu, {cpu.get(), count});
      const int64_t num_launches = emulation::counts.num_graph_launches;
      EXPECT_LT(LargestDifference(SplitStory(*split, *gpu).Run(), expected), tolerance);
      EXPECT_EQ(emulation::counts.num_graph_launches - num_launches,
                whole->info().has_rope() ? 3 : 2);
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
