// How many pages a worker gives its KV pool.
#include "common/worker/memory.h"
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

}  // namespace
}  // namespace kvrelay::test
