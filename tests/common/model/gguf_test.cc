// The files of tests/data/gguf, which llama.cpp's converter wrote.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/runtime/model_loader.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/expected_logits.h"
#include "tests/support/files.h"
#include "tests/support/gguf_file.h"
#include "tests/support/quantized_checkpoints.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;

std::filesystem::path GgufPath(std::string_view name, std::string_view file = "model.gguf") {
  return DataPath("gguf") / name / file;
}

using GgufArchitectureTest = ::testing::TestWithParam<const char*>;

INSTANTIATE_TEST_SUITE_P(, GgufArchitectureTest,
                         ::testing::Values("gemma", "gemma2", "gemma3", "gemma4", "gemma4_moe",
                                           "gpt2", "gpt_oss", "granite", "granitemoe",
                                           "linear_rope", "llama", "llama3", "llama_biased",
                                           "ministral3", "mixtral", "olmo2", "olmo3", "phi", "phi3",
                                           "phi3_longrope", "qwen2", "qwen2_5_vl", "qwen3",
                                           "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_vl",
                                           "smollm3", "stablelm"),
                         [](const auto& test) { return test.param; });

TEST_P(GgufArchitectureTest, GivesTheLogitsOfTransformersBeforeConversion) {
  ASSERT_OK(OpenModel(GgufPath(GetParam()), {}));
  const std::unique_ptr<Backend> backend = CreateCpuBackend({.activations = DType::kF32}).backend;
  const ExpectedLogits expected(DataPath("gguf") / GetParam());
  EXPECT_LT(expected.For(GgufPath(GetParam())).ErrorOn(*backend), kLogitTolerance);
}

// The converter moves rows in both, and columns too in the hybrid.
TEST(GgufModelTest, QuantisedRowsAndColumnsAreBroughtIntoTheOrderOfTheFloats) {
  int num_with_input_order = 0;
  for (const char* model : {"llama", "qwen3_5"}) {
    const auto floats = OpenModel(GgufPath(model), {}).value().weights;
    const auto quantized = OpenModel(GgufPath(model, "q8_0.gguf"), {}).value().weights;
    for (const std::string& name : quantized->Names()) {
      if (!quantized->Info(name).encoding.blocks) continue;
      const std::vector<float> decoded = DecodeWeights(*quantized, name);
      std::vector<float> expected(decoded.size());
      Convert(floats->ReadRows(name, 0, floats->Info(name).num_rows()).data(), DType::kBF16,
              expected.data(), DType::kF32, expected.size());
      EXPECT_THAT(decoded, ::testing::Pointwise(::testing::FloatNear(0.01), expected)) << name;
      const bool has_order = !quantized->OpenQuantized(name).input_order.empty();
      EXPECT_EQ(quantized->Info(name).encoding.has_input_order, has_order) << name;
      num_with_input_order += has_order;
    }
  }
  EXPECT_EQ(num_with_input_order, 1);
}

TEST(GgufModelTest, AFileOfFloatsMayBeQuantisedAsItLoads) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  const auto model = LoadModel(GgufPath("qwen3_5"), *backend, {WeightFormat::kInt8}).value();
  EXPECT_EQ(model->info().fingerprint.quantization, "int8-v1");
}

TEST(GgufTokenizerTest, MatchesTheTokenizerJsonThatItCameFrom) {
  const std::vector<std::string> texts = Json::parse(Slurp(DataPath("tokenizers/texts.json")));
  for (const auto& [name, source] :
       {std::pair("llama", "byte_level"), {"mixtral", "sentencepiece"}}) {
    const auto ours = Tokenizer::Load(OpenModelFiles(GgufPath(name)).value()).value();
    const auto theirs = Tokenizer::Load(DataPath("tokenizers") / source).value();
    ASSERT_EQ(ours->vocab_size(), theirs->vocab_size());
    for (Token token = 0; token < ours->vocab_size(); ++token) {
      EXPECT_EQ(ours->BytesOf(token), theirs->BytesOf(token));
      EXPECT_EQ(ours->IsSpecial(token), theirs->IsSpecial(token));
    }
    for (const std::string& text : texts) {
      const std::vector<Token> tokens = theirs->Encode(text, /*add_special_tokens=*/true).value();
      EXPECT_EQ(ours->Encode(text, /*add_special_tokens=*/true).value(), tokens) << name << text;
      EXPECT_EQ(ours->Decode(tokens, false), theirs->Decode(tokens, false)) << name << text;
    }
  }
}

class EditedGgufTest : public ::testing::Test {
 protected:
  std::filesystem::path Save(const GgufFile& file, std::string_view name = "model.gguf") const {
    WriteFile(folder_ / name, file.Bytes());
    return folder_ / name;
  }

  // The first error of opening the model, and then its tokenizer.
  absl::Status Open(const GgufFile& file) const {
    const std::filesystem::path path = Save(file);
    KVRELAY_RETURN_IF_ERROR(OpenModel(path, {}).status());
    return Tokenizer::Load(OpenModelFiles(path).value()).status();
  }

  std::vector<Token> Encode(const GgufFile& file, std::string_view text) const {
    const auto tokenizer = Tokenizer::Load(OpenModelFiles(Save(file)).value()).value();
    return tokenizer->Encode(text, /*add_special_tokens=*/true).value();
  }

  void Rename(int id, std::string_view text, int type = 3) {
    llama_.metadata["tokenizer.ggml.tokens"][id] = text;
    llama_.metadata["tokenizer.ggml.token_type"][id] = type;
  }

  const TempDir folder_;
  GgufFile llama_{GgufPath("llama")};
};

TEST_F(EditedGgufTest, TheTemplateAndTheSamplingDefaultsComeFromTheFileAndNotFromItsFolder) {
  WriteFile(folder_ / "chat_template.jinja", "wrong");
  WriteFile(folder_ / "config.json", "wrong");
  const ModelFiles files = OpenModelFiles(Save(llama_)).value();
  const auto chat = ChatTemplate::Load(files).value();
  const ChatMessage message{"user", "Hi"};
  EXPECT_EQ(chat->Render({&message, 1}, {}).value().text(),
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
  const Json generation = files.ReadObject("generation_config.json").value();
  EXPECT_EQ(generation["temperature"], 0.5);
  EXPECT_EQ(generation["top_k"], 7);
}

TEST_F(EditedGgufTest, NamingItsFolderOrAFileWithoutTheExtensionGetsAdvice) {
  Save(llama_);
  EXPECT_THAT(OpenModelFiles(folder_.path()), FailsWith("if model.gguf holds the whole model"));
  EXPECT_THAT(OpenModelFiles(Save(llama_, "sha256-0a")), FailsWith("a name that ends in .gguf"));
}

TEST_F(EditedGgufTest, TheEndTokensAreThoseThatItNamesAndTheUsualOnes) {
  const auto end_tokens = [&] { return OpenModel(Save(llama_), {}).value().config.eos_tokens; };
  llama_.metadata["tokenizer.ggml.eot_token_id"] = 9;
  Rename(500, "<|end|>");
  EXPECT_THAT(end_tokens(), ElementsAre(0, 2, 9, 500));
  Rename(502, "<|return|>");
  EXPECT_THAT(end_tokens(), ElementsAre(0, 2, 9, 502));
}

TEST_F(EditedGgufTest, TurnMarkersThatTheConverterLeftUnmarkedAreControlTokens) {
  Rename(500, "<start_of_turn>", /*type=*/1);
  Rename(501, "<end_of_turn>", /*type=*/1);
  EXPECT_THAT(OpenModel(Save(llama_), {}).value().config.eos_tokens, ElementsAre(0, 2, 501));
  EXPECT_THAT(Encode(llama_, "<start_of_turn><end_of_turn>"), ElementsAre(500, 501));
}

TEST_F(EditedGgufTest, Gemma4GetsItsBosWhateverTheFileSays) {
  GgufFile file(GgufPath("mixtral"));
  file.metadata["tokenizer.ggml.add_bos_token"] = false;
  EXPECT_THAT(Encode(file, ""), ElementsAre());
  file.metadata.update(
      {{"tokenizer.ggml.model", "gemma4"}, {"tokenizer.ggml.merges", Json::array()}});
  EXPECT_THAT(Encode(file, ""), ElementsAre(1));
}

TEST_F(EditedGgufTest, YarnKeepsItsOwnMagnitudeAsInLlamaCpp) {
  GgufFile file(GgufPath("qwen2"));
  file.metadata["qwen2.rope.scaling.yarn_attn_factor"] = 0.878;
  EXPECT_NEAR(OpenModel(Save(file), {}).value().config.ropes[0].magnitude, 1.1386, 1e-4);
}

TEST_F(EditedGgufTest, AVocabularyWithAbsurdlyManyMergesIsRefused) {
  GgufFile file(GgufPath("mixtral"));
  Json& tokens = file.metadata["tokenizer.ggml.tokens"] = Json::array();
  for (int before = 1; before < 120; ++before) {
    tokens.push_back(std::string(before, 'a'));
    for (int after = 0; after < 120 && before > 1; ++after) {
      tokens.push_back(std::string(before - 2, 'a') + "b" + std::string(after, 'a'));
    }
  }
  file.metadata["tokenizer.ggml.scores"] = std::vector<float>(tokens.size());
  file.metadata.erase("tokenizer.ggml.token_type");
  EXPECT_THAT(Open(file), FailsWith("their merges would take over"));
}

TEST_F(EditedGgufTest, ARateThatWouldMakeARecurrentStateGrowIsRefused) {
  GgufFile file(GgufPath("qwen3_5"));
  file.tensors.at("blk.0.ssm_a").bytes[3] &= 0x7F;
  EXPECT_THAT(Open(file), FailsWith("blk.0.ssm_a must hold no positive rate"));
}

TEST_F(EditedGgufTest, AnOrdinaryTokenDoesNotBecomeSpecialByPadding) {
  llama_.metadata["tokenizer.ggml.padding_token_id"] = 9;
  EXPECT_FALSE(Tokenizer::Load(OpenModelFiles(Save(llama_)).value()).value()->IsSpecial(9));
}

TEST_F(EditedGgufTest, WhatIsNotSupportedOrIsInconsistentIsNamed) {
  const std::pair<Json, const char*> cases[] = {
      {{{"general.architecture", "mamba"}}, R"(architecture is "mamba", but the supported ones)"},
      {{{"general.type", "adapter"}}, R"(general.type is "adapter")"},
      {{{"llama.block_count", nullptr}}, "llama.block_count is not set"},
      {{{"llama.block_count", 1 << 30}}, "from 1 to 4096"},
      {{{"llama.block_count", 3}}, "layers.2.self_attn.q_proj.weight is missing"},
      {{{"llama.block_count", 1}}, "blk.1.attn_k.weight and 8 more would be left unused"},
      {{{"llama.embedding_length", "wide"}}, R"(llama.embedding_length is "wide")"},
      {{{"llama.feed_forward_length", 64}},
       "has the shape [32, 32], but the model's config implies"},
      {{{"llama.attention.head_count_kv", 3}}, "cannot share 3 KV heads"},
      {{{"llama.attention.causal", false}}, "only causal attention"},
      {{{"llama.rope.dimension_count", 8}}, "rotates only whole heads"},
      {{{"llama.rope.scaling.type", "longrope"}}, "longrope with its two tensors"},
      {{{"llama.rope.scaling.attn_factor", 2.0}}, "only LongRoPE has it"},
      {{{"tokenizer.ggml.model", "t5"}}, R"(tokenizer.ggml.model is "t5")"},
      {{{"tokenizer.ggml.pre", "falcon"}}, R"(tokenizer.ggml.pre is "falcon")"},
      {{{"tokenizer.ggml.pre", nullptr}}, "convert the model again"},
      {{{"tokenizer.ggml.merges", nullptr}}, "merges is not set"},
      {{{"tokenizer.ggml.token_type", {1, 1}}}, "there are 512 tokens"},
      {{{"tokenizer.ggml.eos_token_id", 512}}, "there are 512 tokens"}};
  for (const auto& [patch, message] : cases) {
    GgufFile file = llama_;
    file.metadata.merge_patch(patch);
    EXPECT_THAT(Open(file), FailsWith(message));
  }
  ASSERT_OK(Open(llama_));
  Rename(500, "a");
  EXPECT_THAT(Open(llama_), FailsWith("and 500 are equal"));
}

TEST_F(EditedGgufTest, ATensorThatDoesNotBelongIsNamed) {
  const auto open_with = [&](const std::string& name, const GgufFile::Tensor& tensor) {
    GgufFile file = llama_;
    file.tensors[name] = tensor;
    return Open(file);
  };
  const GgufFile::Tensor norm = llama_.tensors.at("output_norm.weight");
  EXPECT_THAT(open_with("blk.0.attn_q.scale", norm), FailsWith("would be left unused"));
  EXPECT_THAT(open_with("blk.0.post_attention_norm.weight", norm), FailsWith("two tensors for"));
  EXPECT_THAT(open_with("rope_freqs.weight", norm), FailsWith("for each of 8 frequencies"));
  EXPECT_THAT(open_with("blk.0.attn_qkv.weight", norm), FailsWith("its heads need 128"));
  EXPECT_THAT(open_with("output_norm.weight", {8, {32}, std::string(34, '\0')}),
              FailsWith("norm.weight is stored as Q8_0, but must be BF16, F16 or F32"));
}

TEST_F(EditedGgufTest, LayersThatPredictFurtherTokensAreSkipped) {
  llama_.metadata.update({{"llama.block_count", 3}, {"llama.nextn_predict_layers", 1}});
  llama_.tensors["blk.2.nextn.enorm.weight"] = llama_.tensors.at("output_norm.weight");
  EXPECT_EQ(OpenModel(Save(llama_), {}).value().config.num_layers(), 2);
}

TEST(SplitGgufTest, AMissingRenamedOrForeignFileIsNamed) {
  const TempDir copy(DataPath("quantized/gguf_mixed"));
  const auto part = [&](int number) { return copy / Cat("model-0000", number, "-of-00003.gguf"); };
  std::filesystem::remove(copy / "expected.safetensors");
  EXPECT_THAT(OpenModel(copy.path(), {}), FailsWith(".gguf holds the whole model, name that file"));
  std::filesystem::copy(part(1), copy / "renamed.gguf");
  EXPECT_THAT(OpenModel(copy / "renamed.gguf", {}), FailsWith("says that it is file 1 of 3"));

  GgufFile last(part(3));
  last.tensors.erase(last.tensors.begin());
  WriteFile(part(3), last.Bytes());
  EXPECT_THAT(OpenModel(part(1), {}), FailsWith("must come from different models"));
  std::filesystem::remove(part(3));
  EXPECT_THAT(OpenModel(part(1), {}), FailsWith("model-00003-of-00003.gguf is missing"));
}

}  // namespace
}  // namespace kvrelay::test
