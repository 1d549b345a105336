#include "common/runtime/model_loader.h"

#include <gtest/gtest.h>

#include "tests/common/model/faulty_backend.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;

constexpr char kIndex[] = "model.safetensors.index.json";
constexpr char kShard1[] = "model-00001-of-00003.safetensors";
constexpr char kShard2[] = "model-00002-of-00003.safetensors";
constexpr char kNorm[] = "model.norm.weight";
constexpr char kEmbedding[] = "model.embed_tokens.weight";
constexpr char kHead[] = "lm_head.weight";

absl::StatusOr<ModelInfo> Load(const fs::path& path) {
  const std::unique_ptr<Backend> backend = CreateReferenceBackend();
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Model> model, LoadModel(path, *backend));
  return model->info();
}

Fingerprint LoadedFingerprint(const fs::path& path) { return Load(path).value().fingerprint; }

float LogitError(const CheckpointCopy& copy) {
  return ExpectedLogits(copy.path()).ErrorOn(*CreateReferenceBackend());
}

class LoadTest : public ::testing::Test {
 protected:
  absl::Status LoadLlama() const { return Load(llama_.path()).status(); }

  const CheckpointCopy llama_{"llama"};
  const Fingerprint original_ = LoadedFingerprint(llama_.path());
};

TEST_F(LoadTest, InfoDescribesTheCheckpoint) {
  const ModelInfo info = Load(llama_.path()).value();
  EXPECT_EQ(info.architecture, "llama");
  EXPECT_THAT((std::vector{info.vocab_size, info.max_context, info.num_layers, info.num_heads,
                           info.num_kv_heads, info.head_dim}),
              ElementsAre(512, 2048, 2, 4, 2, 16));
  const int layer = 32 * (64 + 32 + 32 + 64) + 3 * 32 * 40 + 2 * 32;
  EXPECT_EQ(info.num_parameters, 2 * 512 * 32 + 2 * layer + 32);
  EXPECT_GE(info.weight_bytes, 2 * info.num_parameters);
  EXPECT_THAT(info.eos_tokens, ElementsAre(2));
  EXPECT_EQ(info.fingerprint.weights.size(), 64);
  EXPECT_EQ(info.fingerprint.quantization, "none");
}

TEST_F(LoadTest, TheBundledModelLoads) { EXPECT_OK(Load(SourcePath("models/tiny"))); }

TEST_F(LoadTest, AnIndexAShardOrAWeightsFileStandsForTheModel) {
  EXPECT_EQ(LoadedFingerprint(llama_ / kIndex), original_);
  EXPECT_EQ(LoadedFingerprint(llama_ / kShard2), original_);
  llama_.EditTensors([](Tensors&) {});
  fs::rename(llama_ / "model.safetensors", llama_ / "tuned.safetensors");
  EXPECT_EQ(LoadedFingerprint(llama_ / "tuned.safetensors"), original_);
  EXPECT_THAT(LoadLlama(), FailsWith("name that file instead"));
}

TEST_F(LoadTest, ALinkedWeightsFileBelongsToTheFolderOfTheLink) {
  const TempDir blobs;
  fs::rename(llama_ / kShard1, blobs / "0123");
  fs::create_symlink(blobs / "0123", llama_ / kShard1);
  EXPECT_EQ(OpenModelFiles(llama_ / kShard1).value().location(), llama_.path());
  EXPECT_EQ(LoadedFingerprint(llama_ / kShard1), original_);
}

TEST_F(LoadTest, AMissingPathOrConfigIsNamed) {
  EXPECT_THAT(Load(llama_ / "absent"), StatusIs(absl::StatusCode::kNotFound, "absent"));
  fs::remove(llama_ / "config.json");
  EXPECT_THAT(LoadLlama(), StatusIs(absl::StatusCode::kNotFound, "config.json"));
}

TEST_F(LoadTest, AMissingShardIsNamed) {
  fs::remove(llama_ / kShard2);
  EXPECT_THAT(LoadLlama(), FailsWith(Cat(kShard2, ", which is missing")));
}

TEST_F(LoadTest, ATruncatedShardIsNamed) {
  for (const uintmax_t size : {fs::file_size(llama_ / kShard2) - 1, uintmax_t{0}}) {
    fs::resize_file(llama_ / kShard2, size);
    EXPECT_THAT(LoadLlama(), AllOf(FailsWith(kShard2), FailsWith("truncated")));
  }
}

TEST_F(LoadTest, AShardWithOtherTensorsThanListedIsNamed) {
  WriteFile(llama_ / kShard2, Slurp(llama_ / kShard1));
  EXPECT_THAT(LoadLlama(), FailsWith(Cat(kShard2, " lacks tensor")));
}

TEST_F(LoadTest, ATensorInTwoShardsIsRefused) {
  const CheckpointCopy whole("llama");
  whole.EditTensors([](Tensors&) {});
  WriteFile(llama_ / kShard2, Slurp(whole / "model.safetensors"));
  EXPECT_THAT(LoadLlama(), FailsWith("and in another shard"));
}

TEST_F(LoadTest, FilesThatTheIndexDoesNotListAreIgnored) {
  fs::copy_file(DataPath("models/mistral/model.safetensors"), llama_ / "extra.safetensors");
  EXPECT_EQ(LoadedFingerprint(llama_.path()), original_);
}

TEST_F(LoadTest, AnIndexYieldsToTheSingleFileUnlessItIsNamed) {
  const CheckpointCopy whole("llama");
  whole.EditTensors([](Tensors&) {});
  fs::copy_file(llama_ / kIndex, whole / kIndex);
  fs::copy_file(llama_ / kShard1, whole / kShard1);
  EXPECT_EQ(LoadedFingerprint(whole.path()), original_);
  EXPECT_THAT(Load(whole / kIndex), FailsWith(Cat(kShard2, ", which is missing")));
}

TEST_F(LoadTest, AMalformedIndexIsRefused) {
  WriteFile(llama_ / kIndex, "{}");
  EXPECT_THAT(LoadLlama(), FailsWith("no weight_map"));
  for (const char* shard : {"3", R"("../other.safetensors")"}) {
    WriteFile(llama_ / kIndex, Cat(R"({"weight_map": {"a": )", shard, "}}"));
    EXPECT_THAT(LoadLlama(), FailsWith("a file beside the index"));
  }
}

TEST_F(LoadTest, AGitLfsPointerIsRecognised) {
  WriteFile(llama_ / kShard2,
            "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
  EXPECT_THAT(LoadLlama(), AllOf(FailsWith(kShard2), FailsWith("git lfs pull")));
}

TEST_F(LoadTest, OtherFormatsAreRefusedByName) {
  for (const char* file : {"tf_model.h5", "model.onnx"}) {
    const TempDir folder;
    WriteFile(folder / file, "weights");
    WriteFile(folder / "training_args.bin", "no weights");
    EXPECT_THAT(Load(folder.path()), StatusIs(absl::StatusCode::kUnimplemented, file));
    EXPECT_THAT(Load(folder / file), StatusIs(absl::StatusCode::kUnimplemented, file));
  }
}

TEST_F(LoadTest, AMissingTensorIsNamed) {
  llama_.EditTensors([](Tensors& tensors) { tensors.erase(kHead); });
  EXPECT_THAT(LoadLlama(), FailsWith("tensor lm_head.weight is missing"));
}

TEST_F(LoadTest, AWrongShapeIsReportedWithTheRightOne) {
  llama_.SetConfig(R"({"head_dim": null})");
  EXPECT_THAT(
      LoadLlama(),
      FailsWith("q_proj.weight has the shape [64, 32], but the model's config implies [32, 32]"));
}

TEST_F(LoadTest, AQuantisedTensorIsNamed) {
  llama_.EditTensors([](Tensors& tensors) { tensors.at(kHead).dtype = "I16"; });
  EXPECT_THAT(LoadLlama(), FailsWith("lm_head.weight is stored as I16"));
}

TEST_F(LoadTest, ATensorThatWouldGoUnusedIsNamed) {
  llama_.EditTensors(
      [](Tensors& tensors) { tensors["model.layers.1.self_attn.o_proj.bias"] = tensors[kNorm]; });
  EXPECT_THAT(LoadLlama(), FailsWith("layers.1.self_attn.o_proj.bias would be left unused"));
}

TEST_F(LoadTest, AWeightSavedWithAndWithoutItsPrefixIsRefused) {
  llama_.EditTensors([](Tensors& tensors) { tensors["norm.weight"] = tensors[kNorm]; });
  EXPECT_THAT(LoadLlama(), FailsWith("norm.weight and model.norm.weight"));
}

TEST_F(LoadTest, SavedBuffersAreIgnored) {
  llama_.EditTensors([](Tensors& tensors) {
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = tensors[kNorm];
  });
  EXPECT_EQ(LoadedFingerprint(llama_.path()), original_);

  const CheckpointCopy gpt2("gpt2");
  gpt2.EditTensors([](Tensors& tensors) { tensors["h.0.attn.bias"] = {"BOOL", {1, 1}, "\1"}; });
  EXPECT_LT(LogitError(gpt2), kLogitTolerance);
}

TEST_F(LoadTest, TiedWeightsMayBeSavedUnderEitherNameOrBoth) {
  const CheckpointCopy qwen2("qwen2");
  const Fingerprint tied = LoadedFingerprint(qwen2.path());
  qwen2.EditTensors([](Tensors& tensors) { tensors[kHead] = tensors[kEmbedding]; });
  EXPECT_EQ(LoadedFingerprint(qwen2.path()), tied);
  qwen2.EditTensors([](Tensors& tensors) { tensors.erase(kEmbedding); });
  EXPECT_EQ(LoadedFingerprint(qwen2.path()), tied);
}

TEST_F(LoadTest, AHeadThatDiffersFromTheEmbeddingIsUsedThoughSaidToBeTied) {
  llama_.SetConfig(R"({"tie_word_embeddings": true})");
  EXPECT_LT(LogitError(llama_), kLogitTolerance);
}

TEST_F(LoadTest, RunningOutOfMemoryIsAStatus) {
  FaultyBackend backend;
  backend.num_matrices_that_fit = 3;
  EXPECT_THAT(LoadModel(llama_.path(), backend).status(),
              StatusIs(absl::StatusCode::kResourceExhausted, "does not fit"));
}

// Puts the files of tests/data/torch/<name> beside the safetensors that have the same weights.
void AddTorchFiles(const CheckpointCopy& copy, std::string_view name) {
  fs::copy(DataPath("torch") / name, copy.path());
}

TEST(TorchLoadTest, GivesTheLogitsAndTheFingerprintOfTheSameWeightsInSafetensors) {
  for (const char* name : {"gpt2", "qwen2"}) {
    const CheckpointCopy copy(name);
    const Fingerprint original = LoadedFingerprint(copy.path());
    for (const auto& entry : fs::directory_iterator(copy.path())) {
      if (entry.path().filename().string().starts_with("model")) fs::remove(entry);
    }
    AddTorchFiles(copy, name);
    EXPECT_EQ(LoadedFingerprint(copy.path()), original) << name;
    EXPECT_LT(LogitError(copy), kLogitTolerance) << name;
  }
}

TEST(TorchLoadTest, SafetensorsArePreferredUnlessAFileIsNamed) {
  constexpr char kShard[] = "pytorch_model-00002-of-00002.bin";
  const CheckpointCopy copy("qwen2");
  const Fingerprint original = LoadedFingerprint(copy.path());
  AddTorchFiles(copy, "qwen2");
  EXPECT_EQ(LoadedFingerprint(copy / kShard), original);
  fs::resize_file(copy / kShard, 1000);
  EXPECT_THAT(Load(copy / kShard), AllOf(FailsWith(kShard), FailsWith("truncated")));
  EXPECT_EQ(LoadedFingerprint(copy.path()), original);
}

using FingerprintTest = LoadTest;

TEST_F(FingerprintTest, IgnoresShardingPrefixesAndSpelling) {
  llama_.EditTensors([](Tensors& tensors) {
    tensors["norm.weight"] = tensors[kNorm];
    tensors.erase(kNorm);
  });
  llama_.SetConfig(R"({"rope_theta": null, "rope_parameters": {"rope_theta": 5e4},
                       "hidden_act": "swish", "torch_dtype": null, "dtype": "float32",
                       "max_position_embeddings": 4096, "eos_token_id": 7})");
  EXPECT_EQ(LoadedFingerprint(llama_.path()), original_);
}

TEST_F(FingerprintTest, OneBitOfOneTensorChangesTheWeightsAlone) {
  std::string shard = Slurp(llama_ / kShard2);
  shard[shard.size() - 2] ^= 1;
  WriteFile(llama_ / kShard2, shard);
  Fingerprint changed = LoadedFingerprint(llama_.path());
  EXPECT_NE(changed.weights, original_.weights);
  changed.weights = original_.weights;
  EXPECT_EQ(changed, original_);
}

TEST_F(FingerprintTest, CoversTheNamesAndTypesOfTensors) {
  llama_.EditTensors([](Tensors& tensors) { std::swap(tensors[kHead], tensors[kEmbedding]); });
  const std::string swapped = LoadedFingerprint(llama_.path()).weights;
  EXPECT_NE(swapped, original_.weights);
  llama_.EditTensors([](Tensors& tensors) { tensors[kNorm].dtype = "F16"; });
  EXPECT_NE(LoadedFingerprint(llama_.path()).weights, swapped);
}

TEST_F(FingerprintTest, ASettingThatChangesTheKvChangesItsField) {
  const std::tuple<const char*, const char*, std::string Fingerprint::*> cases[] = {
      {"llama", R"({"rope_theta": 50000.01})", &Fingerprint::rope},
      {"rope_yarn", R"({"max_position_embeddings": 256})", &Fingerprint::rope},
      {"llama", R"({"rms_norm_eps": 1e-6})", &Fingerprint::architecture},
      {"llama", R"({"hidden_act": "gelu_new"})", &Fingerprint::architecture},
      {"mistral", R"({"sliding_window": 25})", &Fingerprint::architecture},
      {"qwen2", R"({"max_window_layers": 1})", &Fingerprint::architecture},
      {"gpt2", R"({"scale_attn_weights": false})", &Fingerprint::architecture},
      {"gpt2", R"({"n_head": 6})", &Fingerprint::shapes}};
  for (const auto& [name, members, field] : cases) {
    const CheckpointCopy copy(name);
    const Fingerprint before = LoadedFingerprint(copy.path());
    copy.SetConfig(members);
    EXPECT_NE(LoadedFingerprint(copy.path()).*field, before.*field) << members;
  }
}

}  // namespace
}  // namespace kvrelay::test
