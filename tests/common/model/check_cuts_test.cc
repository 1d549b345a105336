// Which numbers of ranks a model takes.
#include <gmock/gmock.h>

#include "common/model/load.h"
#include "tests/support/quantized_checkpoints.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::AllOf;

absl::StatusOr<StoredModel> Cut(const std::filesystem::path& path, int num_ranks,
                                const LoadOptions& options = {}) {
  return FirstRankOf(OpenModel(path, options).value(), options, num_ranks);
}

TEST(CheckCutsTest, ARefusalGivesTheCauseAndTheNumbersThatFit) {
  const std::filesystem::path models = DataPath("models"), tiny = SourcePath("models/tiny");
  EXPECT_THAT(Cut(tiny, 3), AllOf(FailsWith("4 heads"), FailsWith("takes 1, 2, 4")));
  EXPECT_THAT(Cut(tiny, 8), FailsWith("takes 1, 2, 4"));
  EXPECT_THAT(Cut(models / "qwen3", 3), FailsWith("2 KV heads"));
  EXPECT_THAT(Cut(models / "qwen3_moe", 4),
              AllOf(FailsWith("18 units of the MLP"), FailsWith("takes 1, 2")));
  EXPECT_THAT(Cut(models / "olmo2", 2), FailsWith("across all heads"));
  EXPECT_THAT(Cut(models / "llama", 2, {WeightFormat::kInt8}), FailsWith("20 inputs"));
  EXPECT_THAT(Cut(QuantizedCheckpoint("gptq_act_order").model, 2), FailsWith("act-order"));
  EXPECT_THAT(Cut(DataPath("gguf/qwen3_5/q8_0.gguf"), 2), FailsWith("in another order"));
}

TEST(CheckCutsTest, TheFirstRankHasTheTablesAndItsShardOfEveryLayer) {
  const StoredModel whole = Cut(SourcePath("models/tiny"), 1).value();
  const StoredModel first = Cut(SourcePath("models/tiny"), 4).value();
  EXPECT_EQ(first.sizes.output_bytes, whole.sizes.output_bytes);
  // One head each of queries, keys, values and results, a quarter of the MLP, and both norms.
  EXPECT_EQ(first.sizes.layer_bytes[0], 2 * 128 * (4 * 32 + 3 * 64) + 2 * 4 * 128);
}

}  // namespace
}  // namespace kvrelay::test
