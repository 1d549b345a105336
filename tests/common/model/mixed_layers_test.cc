// Models whose layers differ in what they keep: Qwen3.5 and Gemma 4. decoder_test.cc compares them
// with transformers.
#include <gmock/gmock.h>

#include <map>

#include "common/base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/common/model/faulty_backend.h"
#include "tests/common/model/split_story.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;

constexpr const char* kMixedModels[] = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "gemma4",
                                        "gemma4_text"};

// A model with a pool for two sequences of one page. Sequence i has page i and state i.
class TwoSequences {
 public:
  static constexpr int kPageSize = 144;

  TwoSequences(std::string_view name, Backend& backend, const LoadOptions& options = {})
      : model_(LoadSplit(name, backend, {}, options)),
        geometry_(model_->info().Geometry(kPageSize, DType::kF32)),
        store_(CreateKvStore(backend, {}, geometry_, 2 + 2 * geometry_.PagesPerState())) {}

  void Add(int sequence, std::span<const Token> tokens, int num_past, bool wants_logits = true) {
    batch_.Add(tokens, num_past, {&sequence, 1}, wants_logits);
    batch_.AddStateRun({.num_rows = static_cast<int>(tokens.size()),
                        .from = num_past == 0 ? kNoState : sequence,
                        .to = sequence});
  }

  std::vector<float> Forward(absl::FunctionRef<void(int)> on_layer_stored = [](int) {}) {
    const std::span<const float> logits =
        model_->Download(model_->Forward(batch_, *store_, on_layer_stored));
    batch_.Clear();
    return {logits.begin(), logits.end()};
  }

  // What a layer keeps for sequence 0: its state, its first token's KV, or nothing.
  std::vector<float> Kept(int layer) const {
    std::vector<float> kept(geometry_.ShapeOf(layer).SlotBytes(DType::kF32) / sizeof(float));
    if (!kept.empty()) store_->Gather({std::vector{0}, layer, 0, 1}, DType::kF32, kept.data());
    return kept;
  }

  KvStore& store() { return *store_; }

 private:
  const std::unique_ptr<Model> model_;
  const KvGeometry geometry_;
  const std::unique_ptr<KvStore> store_;
  Batch batch_{kPageSize};
};

class MixedLayersTest : public ::testing::Test {
 protected:
  ModelInfo InfoOf(const std::filesystem::path& folder) {
    return LoadModel(folder, *cpu_).value()->info();
  }

  const std::unique_ptr<Backend> cpu_ = CreateCpuBackend({}).backend;
  const std::vector<Token> first_ = {3, 14, 15, 9, 26, 5, 35};
  const std::vector<Token> second_ = {2, 7, 18, 28, 1};
};

TEST_F(MixedLayersTest, InfoSaysWhatEachLayerKeepsAndWhatTheModelAllows) {
  const LayerShape recurrent{.recurrent = {4, 8, 6, /*num_conv_rows=*/2, /*num_channels=*/56}};
  const ModelInfo hybrid = InfoOf(DataPath("models/qwen3_5_text"));
  EXPECT_THAT(hybrid.layer_shapes, ElementsAre(recurrent, LayerShape{1, 16}, recurrent));
  EXPECT_FALSE(hybrid.can_share_prompts);

  const ModelInfo large = InfoOf(DataPath("models/gemma4"));
  const LayerShape windowed{2, 8};
  EXPECT_THAT(large.layer_shapes,
              ElementsAre(windowed, LayerShape{1, 16}, windowed, LayerShape{1, 16}));
  EXPECT_TRUE(large.can_share_prompts);

  const ModelInfo small = InfoOf(DataPath("models/gemma4_text"));
  EXPECT_THAT(small.layer_shapes, ElementsAre(windowed, LayerShape{1, 12}, windowed,
                                              LayerShape{1, 12}, LayerShape(), LayerShape()));
  EXPECT_FALSE(small.can_share_prompts);
}

// Stored KV opens only under the very same text.
TEST_F(MixedLayersTest, TheFingerprintListsTheLayersThatDiffer) {
  EXPECT_EQ(InfoOf(DataPath("models/llama")).fingerprint.shapes,
            "layers=2 hidden=32 heads=4 kv_heads=2 head_dim=16 mlp=40 vocab=512");
  EXPECT_THAT(InfoOf(DataPath("models/qwen3_5_text")).fingerprint.shapes,
              EndsWith("vocab=67 delta_net(keys=2x8 values=4x6 conv=3)=0,2"));
  const Fingerprint gemma = InfoOf(DataPath("models/gemma4_text")).fingerprint;
  EXPECT_THAT(gemma.architecture, EndsWith("window=20,0,20,0,20,0 shared_kv=4:2,5:3"));
  EXPECT_THAT(gemma.shapes, EndsWith("vocab=67 attention(kv_heads=1 head_dim=12)=1,3,5"));
  EXPECT_EQ(gemma.rope,
            "proportional theta=2000 factor=2 proportion=0.6, in windows default theta=300");
}

TEST_F(MixedLayersTest, TensorsThatTransformersIgnoresAreSkippedAndNoOthers) {
  const std::tuple<const char*, const char*, bool> cases[] = {
      {"qwen3_5", "mtp.fc.weight", true},
      {"qwen3_5_text", "model.visual.merger.norm.weight", true},
      {"qwen3_5_text", "model.layers.0.self_attn.q_norm.weight", false},
      {"gemma4", "model.audio_tower.output_proj.weight", true},
      {"gemma4", "model.language_model.layers.1.self_attn.v_proj.weight", false},
      {"gemma4_text", "model.layers.4.self_attn.k_proj.weight", true},
      {"gemma4_text", "model.layers.5.self_attn.k_norm.weight", true}};
  for (const auto& [name, extra, is_skipped] : cases) {
    const CheckpointCopy copy(name);
    const std::string extra_name = extra;
    copy.EditTensors([&](Tensors& tensors) { tensors[extra_name] = tensors.begin()->second; });
    if (is_skipped) {
      EXPECT_EQ(InfoOf(copy.path()).fingerprint, InfoOf(DataPath("models") / name).fingerprint);
    } else {
      EXPECT_THAT(LoadModel(copy.path(), *cpu_).status(), FailsWith("would be left unused"));
    }
  }
}

TEST_F(MixedLayersTest, ABatchHasTheLogitsOfItsSequencesAlone) {
  for (const char* name : kMixedModels) {
    for (const WeightFormat format :
         {WeightFormat::kAsStored, WeightFormat::kInt8, WeightFormat::kInt4}) {
      TwoSequences run(name, *cpu_, {format});
      run.Add(0, first_, 0);
      std::vector<float> alone = run.Forward();
      run.Add(0, second_, 0);
      for (const float logit : run.Forward()) alone.push_back(logit);

      run.Add(0, std::span(first_).first(6), 0, /*wants_logits=*/false);
      run.Forward();
      run.Add(0, std::span(first_).last(1), 6);
      run.Add(1, second_, 0);
      EXPECT_EQ(run.Forward(), alone) << name << " " << NameOf(format);
    }
  }
}

TEST_F(MixedLayersTest, Int8WeightsStayCloseToTheStoredOnes) {
  for (const char* name : {"qwen3_5_text", "gemma4_text"}) {
    TwoSequences stored(name, *cpu_), int8(name, *cpu_, {WeightFormat::kInt8});
    stored.Add(0, first_, 0);
    int8.Add(0, first_, 0);
    // The logits have a standard deviation of about 1.
    EXPECT_LT(LargestDifference(int8.Forward(), stored.Forward()), 0.25) << name;
  }
}

TEST_F(MixedLayersTest, EveryLayerIsAnnouncedInOrderOnceWhatItKeepsIsFinal) {
  for (const char* name : kMixedModels) {
    for (const bool wants_logits : {false, true}) {
      TwoSequences run(name, *cpu_);
      std::vector<std::vector<float>> announced;
      run.Add(0, first_, 0, wants_logits);
      run.Forward([&](int layer) {
        ASSERT_EQ(layer, std::ssize(announced));
        announced.push_back(run.Kept(layer));
      });
      ASSERT_EQ(std::ssize(announced), run.store().geometry().num_layers) << name;
      for (int i = 0; i < std::ssize(announced); ++i) EXPECT_EQ(announced[i], run.Kept(i)) << name;
    }
  }
}

TEST_F(MixedLayersTest, APassWithoutLogitsStopsAtTheLastLayerThatKeepsKv) {
  FaultyBackend backend;
  TwoSequences run("gemma4_text", backend);
  run.Add(0, first_, 0, /*wants_logits=*/false);
  run.Forward();
  // One product makes the layers' inputs. Three layers have six each, and the fourth stops at its
  // KV.
  EXPECT_EQ(backend.matmul_rows.size(), 1 + 3 * 6 + 1);
}

TEST_F(MixedLayersTest, APassAfterReserveAllocatesNothing) {
  for (const char* name : kMixedModels) {
    FaultyBackend backend;
    const std::unique_ptr<Model> model = LoadSplit(name, backend, {});
    SplitStory story(*model, backend);
    backend.num_allocations = 0;
    std::move(story).Run();
    EXPECT_EQ(backend.num_allocations, 0) << name;
  }
}

// The next two show that the checkpoints are sensitive enough for agreement to mean something.

TEST_F(MixedLayersTest, AStateStillMattersAHundredTokensLater) {
  const ExpectedLogits expected(DataPath("models/qwen3_5"));
  const std::span<const Token> tokens = expected.tokens();
  const auto logits_after = [&](bool loses_state) {
    TwoSequences run("qwen3_5", *cpu_);
    run.Add(0, tokens.first(30), 0);
    run.Forward();
    // Only the last recurrent layer loses it, and only in the heads' matrices.
    std::vector<float> state = run.Kept(3);
    const int64_t conv_floats = run.store().geometry().ShapeOf(3).recurrent.conv_floats();
    if (loses_state) std::fill(state.begin() + conv_floats, state.end(), 0.0F);
    run.store().Scatter({std::vector{0}, 3, 0, 1}, DType::kF32, state.data());
    run.Add(0, tokens.subspan(30, 110), 30);
    return run.Forward();
  };
  EXPECT_GT(LargestDifference(logits_after(true), logits_after(false)), 20 * kLogitTolerance);
}

TEST_F(MixedLayersTest, AMissedTensorIsCaught) {
  const std::map<std::string, std::vector<std::string>> cases = {
      {"qwen3_5_text", {"A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight", "q_proj.bias"}},
      {"qwen3_5_moe_text", {"shared_expert_gate.weight"}},
      {"gemma4",
       {"layer_scalar", "router.scale", "per_expert_scale", "layernorm_1.weight",
        "pre_feedforward_layernorm_2.weight"}},
      {"gemma4_text", {"embed_tokens_per_layer.weight", "per_layer_model_projection.weight"}}};
  for (const auto& [name, endings] : cases) {
    for (const std::string& ending : endings) {
      // Every element of those tensors gets the value of the first, as if the others were not read.
      const CheckpointCopy copy(name);
      std::map<std::string, std::string> held;
      copy.EditTensors([&](Tensors& tensors) {
        for (auto& [tensor_name, tensor] : tensors) {
          if (!tensor_name.ends_with(ending)) continue;
          const size_t size = SizeOf(*tensor.FloatType());
          // A layer's scalar has one element, which becomes bf16's 1.
          const std::string_view element =
              ending == "layer_scalar" ? "\x80\x3F" : tensor.bytes.substr(0, size);
          std::string& bytes = held[tensor_name];
          while (bytes.size() < tensor.bytes.size()) bytes += element;
          tensor.bytes = bytes;
        }
      });
      EXPECT_GT(ExpectedLogits(copy.path()).ErrorOn(*cpu_), 20 * kLogitTolerance) << ending;
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
