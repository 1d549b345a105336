// Models whose first layers are on the CPU and the rest on the emulated GPU.
#include <gtest/gtest.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/cuda/emulation/device.h"

namespace kvrelay::test {
namespace {

TEST(StepTest, ASplitModelGivesTheCpusLogitsAndStillReplaysItsDecodeSteps) {
  // The GPU rounds activations to the type of the weights, which for the first two is f32.
  const std::pair<const char*, float> cases[] = {
      {"qwen2", 1e-3F}, {"gpt2", 1e-3F}, {"mistral", 0.02F}, {"gemma3_text", 0.1F}};
  const std::unique_ptr<Backend> cpu = CreateCpuBackend({}).backend;
  for (const auto& [name, tolerance] : cases) {
    const std::unique_ptr<Model> whole = LoadSplit(name, *cpu, {});
    const std::vector<float> expected = SplitStory(*whole, *cpu).Run();
    for (int count = 1; count < whole->info().num_layers; ++count) {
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
