#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "common/base/status.h"
#include "common/runtime/model_loader.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/common/model/faulty_backend.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::Pointwise;

constexpr float kGrossError = 20 * kLogitTolerance;

ExpectedLogits Expected(std::string_view name) { return ExpectedLogits(DataPath("models") / name); }

class TransformersTest : public ::testing::TestWithParam<const char*> {
 protected:
  const ExpectedLogits expected_ = Expected(GetParam());
};

INSTANTIATE_TEST_SUITE_P(
    Checkpoints, TransformersTest,
    ::testing::Values("llama", "llama_biased", "mistral", "qwen2", "qwen3", "gpt2", "gpt2_unscaled",
                      "gemma", "gemma2", "gemma3_text", "gemma3", "phi", "phi_normed", "phi3",
                      "stablelm", "stablelm_parallel", "granite", "smollm3", "olmo2", "olmo3",
                      "ministral", "ministral3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_moe",
                      "mixtral", "mixtral_stacked", "granitemoe", "gpt_oss", "qwen3_5",
                      "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "gemma4", "gemma4_text",
                      "rope_longrope", "rope_linear", "rope_llama3", "rope_yarn",
                      "rope_yarn_mscale", "rope_yarn_attention_factor"),
    [](const auto& test) { return test.param; });

TEST_P(TransformersTest, TheReferenceBackendAgreesInChunksOfAnySize) {
  const std::unique_ptr<Backend> backend = CreateReferenceBackend();
  const std::vector<float> logits = expected_.Compute(*backend);
  EXPECT_LT(expected_.ErrorOf(logits), kLogitTolerance);
  EXPECT_EQ(expected_.Compute(*backend, /*chunk_size=*/7, /*page_size=*/5), logits);
  EXPECT_EQ(expected_.Compute(*backend, /*chunk_size=*/1), logits);
}

TEST_P(TransformersTest, EveryCpuTargetAgreesInChunksOfAnySize) {
  ASSERT_THAT(CpuTargets(), Not(IsEmpty()));
  for (const std::string& target : CpuTargets()) {
    SCOPED_TRACE(target);
    const CpuBackendResult cpu = CreateCpuBackend({.target = target});
    ASSERT_THAT(cpu.problems, IsEmpty());
    const std::vector<float> logits = expected_.Compute(*cpu.backend);
    EXPECT_LT(expected_.ErrorOf(logits), kLogitTolerance);
    EXPECT_EQ(expected_.Compute(*cpu.backend, /*chunk_size=*/7, /*page_size=*/5), logits);
    EXPECT_EQ(expected_.Compute(*cpu.backend, /*chunk_size=*/1), logits);
  }
}

TEST_P(TransformersTest, TargetsOfOneNumericsNameGiveTheSameLogits) {
  for (const DType activations : {DType::kF32, DType::kBF16}) {
    std::map<std::string, std::vector<float>> by_numerics;
    for (const std::string& target : CpuTargets()) {
      const auto backend = CreateCpuBackend({.target = target, .activations = activations}).backend;
      const std::vector<float> logits = expected_.Compute(*backend);
      EXPECT_EQ(logits, by_numerics.emplace(backend->numerics(), logits).first->second) << target;
    }
  }
}

TEST_P(TransformersTest, InputEmbeddingsAreThoseOfTransformersAndStandForTheirTokens) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  const auto model = LoadModel(DataPath("models") / GetParam(), *backend).value();
  const std::span<const float> ours = model->Embed(std::span(expected_.tokens()).first(1));
  EXPECT_THAT(std::vector(ours.begin(), ours.end()), Pointwise(FloatEq(), expected_.embedding()));
  ASSERT_EQ(model->info().takes_embeddings, GetParam() != std::string_view("gemma4_text"));
  if (!model->info().takes_embeddings) return;
  EXPECT_EQ(expected_.Feed(*backend, {.as_embeddings = true}), expected_.Compute(*backend));
}

TEST(EditTest, KeysThatAreMovedOnGiveTheSameLogitsWithEveryKindOfRope) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  for (const char* name :
       {"llama", "gemma3_text", "gemma3", "phi", "stablelm", "smollm3", "ministral3", "olmo3",
        "rope_longrope", "qwen3_5", "gemma4", "gemma4_text"}) {
    const ExpectedLogits expected = Expected(name);
    EXPECT_LT(expected.ErrorOf(expected.Feed(*backend, {.move_by = 37})), kLogitTolerance) << name;
  }
}

Fingerprint FingerprintOf(const std::filesystem::path& folder) {
  const std::unique_ptr<Backend> backend = CreateReferenceBackend();
  return LoadModel(folder, *backend).value()->info().fingerprint;
}

// Stored KV opens only under the very same text.
TEST(FingerprintTextTest, AModelShowsNoOptionThatItDoesNotUse) {
  const Fingerprint llama = FingerprintOf(DataPath("models/llama"));
  EXPECT_EQ(llama.architecture,
            "llama norm_epsilon=1e-05 activation=silu scale_scores=1 window=none");
  EXPECT_EQ(llama.rope, "default theta=50000");
}

TEST(PrefixTest, ATextTowerIsFoundUnderEveryNameThatTransformersHasGivenIt) {
  constexpr std::string_view kStored = "language_model.model.";
  for (const char* prefix : {"model.language_model.", "language_model."}) {
    const CheckpointCopy copy("gemma3");
    copy.EditTensors([&](Tensors& tensors) {
      for (const auto& [name, tensor] : std::exchange(tensors, {})) {
        tensors[name.starts_with(kStored) ? Cat(prefix, name.substr(kStored.size()))
                                          : "model." + name] = tensor;
      }
    });
    EXPECT_EQ(FingerprintOf(copy.path()), FingerprintOf(DataPath("models/gemma3"))) << prefix;
  }
}

TEST(ExpertNamesTest, AStackHasTheFingerprintOfItsExpertsStoredApart) {
  const CheckpointCopy copy("mixtral_stacked");
  copy.EditTensors([](Tensors& tensors) {
    const Tensor stack = tensors.extract("model.layers.1.mlp.experts.gate_up_proj").mapped();
    const size_t size_bytes = stack.bytes.size() / 8;
    for (int i = 0; i < 8; ++i) {
      tensors[Cat("layers.1.block_sparse_moe.experts.", i / 2, i % 2 ? ".w3" : ".w1", ".weight")] =
          {stack.dtype, {20, 32}, stack.bytes.substr(i * size_bytes, size_bytes)};
    }
  });
  EXPECT_EQ(FingerprintOf(copy.path()), FingerprintOf(DataPath("models/mixtral_stacked")));
}

TEST(ExpertNamesTest, ExpertsThatDoNotMatchTheConfigAreRefusedHoweverTheyAreStored) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"num_local_experts": 3})", "mlp.gate.weight has the shape"},
      {R"({"intermediate_size": 10})", "mlp.experts.0.gate_proj.weight has the shape"}};
  const std::unique_ptr<Backend> backend = CreateReferenceBackend();
  for (const char* name : {"mixtral", "mixtral_stacked", "granitemoe"}) {
    for (const auto& [members, fault] : cases) {
      const CheckpointCopy copy(name);
      copy.SetConfig(members);
      EXPECT_THAT(LoadModel(copy.path(), *backend).status(), FailsWith(fault)) << name;
    }
  }
}

// These show that the checkpoints are sensitive enough for the agreement above to mean something.

TEST(PlantedBugTest, RopeFrequenciesThatAreOffByAThousandthAreCaught) {
  FaultyBackend backend;
  backend.corrupt_spec = [](AttentionSpec& spec) {
    for (float& frequency : spec.ropes.back().frequencies) frequency *= 1.001f;
    for (float& frequency : spec.ropes.back().long_frequencies) frequency *= 1.001f;
  };
  for (const char* name :
       {"llama", "qwen2", "qwen3", "rope_linear", "rope_llama3", "rope_yarn", "gemma", "phi",
        "stablelm", "rope_longrope", "olmo2", "olmo3", "ministral", "mistral3", "qwen2_5_vl",
        "qwen3_vl", "qwen3_5", "gemma4"}) {
    EXPECT_GT(Expected(name).ErrorOn(backend), kGrossError) << name;
  }
}

TEST(PlantedBugTest, AMissedRopeSettingIsCaught) {
  const std::pair<const char*, const char*> cases[] = {
      {"llama", R"({"rope_theta": null})"},
      {"mistral", R"({"rope_parameters": null})"},
      {"rope_linear", R"({"rope_scaling": null})"},
      {"rope_llama3", R"({"rope_scaling": null})"},
      {"rope_yarn", R"({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1}})"},
      {"rope_yarn", R"({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": false}})"}};
  FaultyBackend backend;
  for (const auto& [name, members] : cases) {
    const CheckpointCopy copy(name);
    copy.SetConfig(members);
    EXPECT_GT(ExpectedLogits(copy.path()).ErrorOn(backend), kGrossError) << name << members;
  }
}

TEST(PlantedBugTest, AMissedOptionIsCaughtAndChangesTheFingerprintIfItChangesTheKv) {
  const std::tuple<const char*, const char*, bool> cases[] = {
      {"gemma2", R"({"attn_logit_softcapping": null})", true},
      {"gemma2", R"({"final_logit_softcapping": null})", false},
      {"gemma2", R"({"query_pre_attn_scalar": 12})", true},
      {"gemma3_text", R"({"rope_local_base_freq": null})", true},
      {"gemma3_text", R"({"rope_scaling": null})", true},
      {"gemma3_text", R"({"sliding_window_pattern": 3})", true},
      {"phi", R"({"partial_rotary_factor": 1})", true},
      {"stablelm", R"({"partial_rotary_factor": 0.5})", true},
      {"granite", R"({"attention_multiplier": null})", true},
      {"granite", R"({"embedding_multiplier": null})", true},
      {"granite", R"({"residual_multiplier": null})", true},
      {"granite", R"({"logits_scaling": null})", false},
      {"smollm3", R"({"no_rope_layers": [1, 0, 0], "layer_types": ["full_attention",
                      "sliding_attention", "full_attention"]})",
       true},
      {"olmo3", R"({"rope_scaling": null})", true},
      {"qwen3_moe", R"({"norm_topk_prob": true})", true},
      {"qwen3_moe", R"({"num_experts_per_tok": 2})", true},
      {"mixtral", R"({"num_experts_per_tok": 3})", true},
      {"gpt_oss", R"({"sliding_window": 13})", true},
      {"gpt_oss", R"({"num_experts_per_tok": 3})", true},
      {"gpt_oss", R"({"layer_types": ["full_attention", "sliding_attention"]})", true},
      {"qwen3_5_text", R"({"partial_rotary_factor": 0.5})", true},
      {"qwen3_5_text", R"({"rope_parameters": null})", true},
      {"qwen3_5_moe_text", R"({"num_experts_per_tok": 3})", true},
      {"gemma4_text", R"({"rope_parameters": null})", true},
      {"gemma4_text", R"({"sliding_window": 21})", true},
      {"gemma4_text", R"({"final_logit_softcapping": 3})", false},
      {"granitemoe", R"({"residual_multiplier": null})", true},
      {"ministral3", R"({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 128,
                         "original_max_position_embeddings": 16, "mscale": 1, "mscale_all_dim": 1,
                         "llama_4_scaling_beta": 0}})",
       true},
      {"rope_longrope", R"({"max_position_embeddings": 4096})", true},
      {"rope_longrope", R"({"rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1, 1, 1],
                                             "long_factor": [1.1, 1.5, 3, 7, 12, 8]}})",
       true}};
  FaultyBackend backend;
  for (const auto& [name, members, changes_kv] : cases) {
    SCOPED_TRACE(Cat(name, members));
    const CheckpointCopy copy(name);
    const Fingerprint before = FingerprintOf(copy.path());
    copy.SetConfig(members);
    EXPECT_GT(ExpectedLogits(copy.path()).ErrorOn(backend), kGrossError);
    EXPECT_EQ(FingerprintOf(copy.path()) != before, changes_kv);
  }
}

TEST(PlantedBugTest, AWindowThatIsOffByOneIsCaught) {
  for (const int excess : {-1, 1}) {
    FaultyBackend backend;
    backend.corrupt_attend = [&](int& window, Rows) { window += window == 0 ? 0 : excess; };
    for (const char* name : {"mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3",
                             "smollm3", "olmo3", "ministral", "gemma4", "gemma4_text"}) {
      EXPECT_GT(Expected(name).ErrorOn(backend), kGrossError) << name << " " << excess;
    }
  }
}

TEST(PlantedBugTest, AQueryHeadThatReadsAnotherKvHeadIsCaught) {
  FaultyBackend backend;
  int head_dim = 0;
  backend.corrupt_spec = [&](AttentionSpec& spec) { head_dim = spec.head_dim; };
  backend.corrupt_attend = [&](int&, Rows queries) {
    for (int i = 0; i < queries.num_rows; ++i) {
      float* first = queries.row(i);
      std::swap_ranges(first, first + head_dim, first + queries.num_cols - head_dim);
    }
  };
  for (const char* name : {"llama", "mistral", "qwen2", "qwen3", "gpt2"}) {
    EXPECT_GT(Expected(name).ErrorOn(backend), kGrossError) << name;
  }
}

TEST(ExpertsPassTest, ATokenGoesThroughItsOwnExpertsAndABatchThroughEachOnce) {
  FaultyBackend backend;
  const auto model = LoadModel(DataPath("models/mixtral"), backend).value();
  const auto store = backend.CreateKvStore(model->info().Geometry(64, DType::kF32), 1);
  const auto count_products = [&](int num_tokens) {
    Batch batch(64);
    batch.Add(SomeTokens(num_tokens), 0, std::vector{0}, /*wants_logits=*/false);
    backend.matmul_rows.clear();
    model->Forward(batch, *store, [](int) {});
    return backend.matmul_rows.size();
  };
  // The first layer has three products beside its experts' two each, and the last stops at its KV.
  EXPECT_EQ(count_products(1), 3 + 2 * 2 + 1);
  EXPECT_EQ(count_products(64), 3 + 2 * 4 + 1);
}

class ForwardTest : public ::testing::Test {
 protected:
  static constexpr int kPageSize = 4;

  // A sequence of `length` tokens, in pages of its own.
  void Add(int sequence, int length, bool wants_logits) {
    std::vector<Token> tokens(length);
    for (int i = 0; i < length; ++i) tokens[i] = 100 * sequence + i;
    batch_.Add(tokens, 0, std::vector{2 * sequence, 2 * sequence + 1}, wants_logits);
  }

  std::vector<float> Forward(absl::FunctionRef<void(int)> on_layer_stored = [](int) {}) {
    const std::span<const float> logits =
        model_->Download(model_->Forward(batch_, *store_, on_layer_stored));
    batch_.Clear();
    return {logits.begin(), logits.end()};
  }

  // The keys and values of the first token of sequence 0.
  std::vector<float> Kv(int layer) const {
    std::vector<float> kv(store_->geometry().SlotBytes(DType::kF32) / sizeof(float));
    store_->Gather({std::vector{0}, layer, 0, 1}, DType::kF32, kv.data());
    return kv;
  }

  FaultyBackend backend_;
  std::unique_ptr<Model> model_ = LoadModel(DataPath("models/llama"), backend_).value();
  std::unique_ptr<KvStore> store_ =
      backend_.CreateKvStore(model_->info().Geometry(kPageSize, DType::kF32), 6);
  Batch batch_{kPageSize};
};

TEST_F(ForwardTest, ABatchHasTheLogitsOfItsSequencesAlone) {
  Add(0, 5, true);
  std::vector<float> alone = Forward();
  Add(2, 3, true);
  for (const float logit : Forward()) alone.push_back(logit);
  ASSERT_EQ(alone.size(), 2 * 512);

  Add(0, 5, true);
  Add(1, 8, false);
  Add(2, 3, true);
  EXPECT_EQ(Forward(), alone);
}

TEST_F(ForwardTest, WithoutLogitsTheLastLayerStopsAtItsKv) {
  Add(0, 5, false);
  EXPECT_THAT(Forward(), IsEmpty());
  EXPECT_THAT(backend_.matmul_rows, ElementsAre(5, 5, 5, 5, /* last layer */ 5));
}

TEST_F(ForwardTest, AfterItsAttentionTheLastLayerComputesOnlyLogitRows) {
  Add(0, 5, true);
  Forward();
  EXPECT_THAT(backend_.matmul_rows, ElementsAre(5, 5, 5, 5, /* last layer */ 5, 1, 1, 1, 1));
}

TEST_F(ForwardTest, ALayerIsAnnouncedAsSoonAsItsKvIsFinal) {
  std::vector<std::vector<float>> announced;
  std::vector<size_t> num_products;
  Add(0, 5, true);
  Forward([&](int layer) {
    announced.push_back(Kv(layer));
    num_products.push_back(backend_.matmul_rows.size());
  });
  EXPECT_THAT(announced, ElementsAre(Kv(0), Kv(1)));
  EXPECT_THAT(num_products, ElementsAre(1, 5));
}

TEST_F(ForwardTest, OnlyALargerBatchAllocates) {
  Add(0, 6, true);
  Forward();
  backend_.num_allocations = 0;
  for (const int length : {1, 6, 3}) {
    Add(0, length, true);
    Forward();
  }
  EXPECT_EQ(backend_.num_allocations, 0);
  Add(0, 7, true);
  Forward();
  EXPECT_GT(backend_.num_allocations, 0);
}

TEST_F(ForwardTest, AnEmptyBatchHasNoLogits) { EXPECT_THAT(Forward(), IsEmpty()); }

TEST(BatchTest, PageTablesAreCutToTheTokensSoFar) {
  Batch batch(4);
  batch.Add(std::vector{7, 8, 9}, 5, std::vector{10, 11, 12}, false);
  batch.Add(std::vector{6}, 0, std::vector{20, 21}, true);
  const PagedBatch paged = batch.paged();
  const auto list = [](std::span<const int32_t> x) { return std::vector(x.begin(), x.end()); };
  EXPECT_THAT(list(batch.tokens()), ElementsAre(7, 8, 9, 6));
  EXPECT_THAT(list(batch.logit_rows()), ElementsAre(3));
  EXPECT_THAT(list(paged.positions), ElementsAre(5, 6, 7, 0));
  EXPECT_THAT(list(paged.qo_indptr), ElementsAre(0, 3, 4));
  EXPECT_THAT(list(paged.kv_indptr), ElementsAre(0, 2, 3));
  EXPECT_THAT(list(paged.kv_indices), ElementsAre(10, 11, 20));
  EXPECT_THAT(list(paged.kv_last_page_len), ElementsAre(4, 1));
}

}  // namespace
}  // namespace kvrelay::test
