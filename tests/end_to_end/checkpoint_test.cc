// Every architecture, through a pair of workers, against transformers.
#include <gtest/gtest.h>

#include "tests/end_to_end/workers.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"

namespace kvrelay::test {
namespace {

// The largest difference from transformers' logits, with each prompt's KV computed remotely.
float ErrorThroughAPair(const std::filesystem::path& folder, const ExpectedLogits& expected) {
  Pair pair({.model = folder,
             .tokenizer = DataPath("tokenizers/sentencepiece"),
             .kv_dtype = DType::kF32});
  std::vector<float> logits;
  for (const int position : expected.positions()) {
    const Tokens prompt(expected.tokens().begin(), expected.tokens().begin() + position + 1);
    const v1::GenerateResponse response = pair.decode.Generate(Request(prompt, 1));
    // A hybrid's hand-off ends at its snapshot: the last page boundary that leaves 8 tokens.
    const int end = pair.decode.model().info().is_hybrid() && position >= 23
                        ? (position - 7) / 16 * 16
                        : position;
    ExpectRemote(response, end - response.usage().cached_tokens());
    const LogitRow row = pair.decode.model().TakeLogits().at(0);
    logits.insert(logits.end(), row.begin(), row.end());
  }
  return expected.ErrorOf(logits);
}

float ErrorThroughAPair(const std::filesystem::path& folder) {
  return ErrorThroughAPair(folder, ExpectedLogits(folder));
}

TEST(CheckpointTest, LongRopeMatchesTransformersOnBothSidesOfTheOriginalContext) {
  constexpr int kOriginalContext = 131;
  const std::filesystem::path folder = DataPath("models/rope_longrope");
  EXPECT_LT(ErrorThroughAPair(folder, ExpectedLogits(folder, "expected_short")), kLogitTolerance);
  // The long run used the long factors at every position, as no shorter prompt does.
  ExpectedLogits expected(folder);
  expected.SkipLogits(kOriginalContext);
  ASSERT_FALSE(expected.positions().empty());
  EXPECT_LT(ErrorThroughAPair(folder, expected), kLogitTolerance);
}

TEST(CheckpointTest, EveryOtherArchitectureAndRopeTypeMatchesTransformers) {
  int num_checkpoints = 0;
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("models"))) {
    if (entry.path().filename() == "rope_longrope") continue;
    EXPECT_LT(ErrorThroughAPair(entry.path()), kLogitTolerance) << entry.path();
    ++num_checkpoints;
  }
  EXPECT_GE(num_checkpoints, 21);
}

TEST(CheckpointTest, RopeSettingsCountWhereverTheyAreSpelled) {
  const auto error_with = [](std::string_view members) {
    const CheckpointCopy copy("llama");
    copy.SetConfig(members);
    return ErrorThroughAPair(copy.path());
  };
  EXPECT_GT(error_with(R"({"rope_theta": null})"), 10 * kLogitTolerance);
  EXPECT_LT(error_with(R"({"rope_theta": null,
                           "rope_parameters": {"rope_type": "default", "rope_theta": 50000}})"),
            kLogitTolerance);
  for (const std::string key : {"type", "rope_type"}) {
    const std::string linear = R"({"rope_scaling": {")" + key + R"(": "linear", "factor": )";
    EXPECT_LT(error_with(linear + "1}}"), kLogitTolerance);
    EXPECT_GT(error_with(linear + "2}}"), 10 * kLogitTolerance);
  }
}

TEST(CheckpointTest, TensorsDecideTheirTypeAndANullHeadDimIsDerived) {
  const CheckpointCopy llama("llama");  // its head_dim is not hidden_size / num_attention_heads
  for (const char* members : {R"({"torch_dtype": null})", R"({"dtype": "float32"})"}) {
    llama.SetConfig(members);
    EXPECT_LT(ErrorThroughAPair(llama.path()), kLogitTolerance);
  }
  const CheckpointCopy qwen("qwen2");
  qwen.SetConfig(R"({"head_dim": null})");
  EXPECT_LT(ErrorThroughAPair(qwen.path()), kLogitTolerance);
}

TEST(CheckpointTest, AFileThatTheIndexDoesNotListIsIgnored) {
  const CheckpointCopy copy("llama");
  std::filesystem::copy(DataPath("models/mistral/model.safetensors"), copy / "extra.safetensors");
  EXPECT_LT(ErrorThroughAPair(copy.path()), kLogitTolerance);
}

}  // namespace
}  // namespace kvrelay::test
