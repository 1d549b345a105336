// Checkpoints that are stored quantised, in every encoding.
#include "tests/support/quantized_checkpoints.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <set>

#include "common/runtime/model_loader.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// The same as digest_of() in tools/make_quantized_fixtures.py.
uint64_t DigestOfWeights(const WeightSource& source, const std::string& name) {
  uint64_t digest = 0, index = 0;
  for (const float value : DecodeWeights(source, name)) {
    digest += std::bit_cast<uint32_t>(value) * (2 * index++ + 1);
  }
  return digest;
}

ModelInfo InfoOf(const std::filesystem::path& model) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  return LoadModel(model, *backend).value()->info();
}

class QuantizedCheckpointTest : public ::testing::TestWithParam<const char*> {
 protected:
  const QuantizedCheckpoint checkpoint_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, QuantizedCheckpointTest, ::testing::ValuesIn(kQuantizedCheckpoints),
                         [](const auto& test) { return test.param; });

TEST_P(QuantizedCheckpointTest, EveryWeightEqualsWhatItsMakersLibraryDecodes) {
  const StoredModel stored = OpenModel(checkpoint_.model, {}).value();
  Json digests;
  for (const std::string& name : stored.weights->Names()) {
    if (!stored.weights->Info(name).encoding.blocks) continue;
    digests[name.starts_with("model.") ? name : "model." + name] =
        DigestOfWeights(*stored.weights, name);
  }
  EXPECT_EQ(digests, checkpoint_.decoded["digests"]);
}

TEST_P(QuantizedCheckpointTest, TheLogitsAreThoseOfTransformersWithTheSameBitsInAnyChunks) {
  const ExpectedLogits& expected = checkpoint_.expected;
  EXPECT_LT(expected.ErrorOn(*CreateReferenceBackend()), checkpoint_.tolerance());
  std::map<std::string, std::vector<float>> by_numerics;
  for (const std::string& target : CpuTargets()) {
    SCOPED_TRACE(target);
    const std::unique_ptr<Backend> backend = CreateCpuBackend({.target = target}).backend;
    const std::vector<float> logits = expected.Compute(*backend);
    EXPECT_LT(expected.ErrorOf(logits), checkpoint_.tolerance());
    EXPECT_EQ(expected.Compute(*backend, /*chunk_size=*/1), logits);
    EXPECT_EQ(logits, by_numerics.emplace(backend->numerics(), logits).first->second);
  }
}

// Real rows are longer than these, so their scales take a smaller share.
TEST_P(QuantizedCheckpointTest, NoMatrixIsWidenedInMemory) {
  const StoredModel stored = OpenModel(checkpoint_.model, {}).value();
  for (const std::string& name : stored.weights->Names()) {
    const auto [encoding, shape] = stored.weights->Info(name);
    if (!encoding.blocks || shape[0] % kBlockOutputs != 0 || shape[1] < 128) continue;
    double stored_bytes = 0;
    for (const std::string_view bytes : stored.weights->StoredBytes(name))
      stored_bytes += bytes.size();
    const QuantizedMatrix matrix{*encoding.blocks, static_cast<int>(shape[0]),
                                 static_cast<int>(shape[1])};
    EXPECT_LE(matrix.size_bytes(), 1.07 * stored_bytes) << name;
  }
  // The CPU pads a matrix of floats, such as the embedding, to a whole panel.
  constexpr int kPaddingBytes = 16 << 10;
  EXPECT_NEAR(InfoOf(checkpoint_.model).weight_bytes, stored.sizes.total_bytes(), kPaddingBytes);
}

TEST_P(QuantizedCheckpointTest, ItIsNeverQuantisedASecondTime) {
  EXPECT_THAT(OpenModel(checkpoint_.model, {WeightFormat::kInt4}),
              FailsWith("is quantised already, and --weights int4 would round it a second time"));
}

class EditedQuantizedTest : public ::testing::Test {
 protected:
  static constexpr const char* kModule = "model.layers.0.mlp.up_proj.";

  static std::string NameOf(const char* part) { return Cat(kModule, part); }

  // Changes the first bytes of one of the module's tensors.
  void Overwrite(const CheckpointCopy& copy, const char* part, std::string_view start) {
    copy.EditTensors([&](Tensors& tensors) {
      Tensor& tensor = tensors.at(NameOf(part));
      held_ = Cat(start, tensor.bytes.substr(start.size()));
      tensor.bytes = held_;
    });
  }

  absl::Status Load(const CheckpointCopy& copy) {
    return LoadModel(copy.path(), *backend_).status();
  }

  const std::unique_ptr<Backend> backend_ = CreateReferenceBackend();
  std::string held_;
};

// The copy of an FP8 checkpoint in which each module stores an input_scale.
class Fp8InputsTest : public EditedQuantizedTest {
 protected:
  bool AllowsFp8Inputs(std::string_view scheme, const char* module = kModule) {
    copy_.SetConfig(Cat(R"({"quantization_config": )", scheme, "}"));
    const StoredModel stored = OpenModel(copy_.path(), {}).value();
    return stored.weights->Info(Cat(module, "weight")).encoding.allows_fp8_inputs;
  }

  const CheckpointCopy copy_{"../quantized/fp8_modelopt"};
};

TEST_F(Fp8InputsTest, CompressedTensorsMustDeclareThemInEveryGroupWithFp8Weights) {
  const std::string fp8 = R"({"type": "float", "num_bits": 8})";
  const std::string int8 = R"({"type": "int", "num_bits": 8})";
  const auto group = [](const std::string& weights, const std::string& inputs) {
    return Cat(R"({"weights": )", weights, R"(, "input_activations": )", inputs, "}");
  };
  const auto allows = [&](const std::string& first, const std::string& second) {
    return AllowsFp8Inputs(Cat(R"({"quant_method": "compressed-tensors", "config_groups": {"a": )",
                               first, R"(, "b": )", second, "}}"));
  };
  EXPECT_TRUE(allows(group(fp8, fp8), group(fp8, fp8)));
  EXPECT_TRUE(allows(group(fp8, fp8), group(int8, "null")));
  EXPECT_FALSE(allows(group(fp8, "null"), group(fp8, fp8)));
  EXPECT_FALSE(allows(group(fp8, fp8), group(fp8, int8)));
  EXPECT_FALSE(allows(group(fp8, fp8), group(fp8, R"({"type": "float", "num_bits": 4})")));
  EXPECT_FALSE(AllowsFp8Inputs(R"({"quant_method": "compressed-tensors"})"));
}

TEST_F(Fp8InputsTest, DynamicSchemesDeclareThemForAllModulesAndStaticOnesForThoseWithAScale) {
  copy_.EditTensors([](Tensors& tensors) { ASSERT_EQ(tensors.erase(NameOf("input_scale")), 1); });
  constexpr const char* kScaled = "model.layers.0.mlp.gate_proj.";
  for (const char* scheme :
       {R"({"quant_method": "fp8", "activation_scheme": "dynamic"})",
        R"({"quant_method": "fbgemm_fp8"})",
        R"({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"})"}) {
    EXPECT_TRUE(AllowsFp8Inputs(scheme)) << scheme;
  }
  for (const char* scheme : {R"({"quant_method": "fp8", "activation_scheme": "static"})",
                             R"({"quant_method": "modelopt", "quant_algo": "FP8"})"}) {
    EXPECT_TRUE(AllowsFp8Inputs(scheme, kScaled)) << scheme;
    EXPECT_FALSE(AllowsFp8Inputs(scheme)) << scheme;
  }
  EXPECT_FALSE(AllowsFp8Inputs(R"({"quant_method": "fp8"})", kScaled));
  EXPECT_FALSE(AllowsFp8Inputs("null", kScaled));
  WriteFile(copy_ / "hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  EXPECT_TRUE(AllowsFp8Inputs("null", kScaled));
}

TEST_F(EditedQuantizedTest, TheFingerprintNamesTheEncodingAndCoversEveryStoredPart) {
  EXPECT_EQ(InfoOf(QuantizedCheckpoint("gguf_q4_k").model).fingerprint.quantization, "Q4_0+Q4_K");
  const CheckpointCopy copy("../quantized/awq");
  EXPECT_EQ(InfoOf(copy.path()).fingerprint.quantization, "awq_int4_1x64+awq_int4_1xall");
  std::set<std::string> digests = {InfoOf(copy.path()).fingerprint.weights};
  for (const char* part : {"qweight", "qzeros", "scales"}) {
    Overwrite(copy, part, "!");
    EXPECT_TRUE(digests.insert(InfoOf(copy.path()).fingerprint.weights).second) << part;
  }

  const CheckpointCopy gptq("../quantized/gptq_v2");
  const Fingerprint v2 = InfoOf(gptq.path()).fingerprint;
  gptq.SetConfig(R"({"quantization_config": {"quant_method": "gptq"}})");
  EXPECT_NE(InfoOf(gptq.path()).fingerprint.weights, v2.weights);
}

TEST_F(EditedQuantizedTest, SymmetricGptqKeepsNoZeroPoints) {
  const auto offsets_of = [](const char* name) {
    const StoredModel stored = OpenModel(DataPath("quantized") / name, {}).value();
    return stored.weights->Info(NameOf("weight")).encoding.blocks->offsets;
  };
  EXPECT_EQ(offsets_of("gptq"), Offsets::kNone);
  EXPECT_EQ(offsets_of("gptq_v2"), Offsets::kZeroPoints);
}

// GPTQModel subtracts from a whole word, so a zero point of 0 borrows from its neighbour.
TEST_F(EditedQuantizedTest, AGptqZeroPointOfZeroSurvivesBeingStoredLessOne) {
  const CheckpointCopy v2("../quantized/gptq_v2"), v1("../quantized/gptq_v2");
  const auto set_word = [&](const CheckpointCopy& copy, uint32_t word) {
    Overwrite(copy, "qzeros", {reinterpret_cast<const char*>(&word), sizeof word});
    const StoredModel stored = OpenModel(copy.path(), {}).value();
    const WeightSource& source = *stored.weights;
    QuantizedRow row(*source.Info(NameOf("weight")).encoding.blocks, 128);
    std::vector<int> zero_points;
    for (int output = 0; output < 8; ++output) {
      source.OpenQuantized(NameOf("weight")).read(output, row);
      zero_points.push_back(row.offsets[0]);
    }
    return zero_points;
  };
  v1.SetConfig(R"({"quantization_config": {"quant_method": "gptq"}})");
  const std::vector<int> expected = {0, 5, 0, 0, 15, 1, 7, 0};
  EXPECT_EQ(set_word(v2, 0x071F0050), expected);
  EXPECT_EQ(set_word(v1, 0x071F0050U - 0x11111111U), expected);
}

TEST_F(EditedQuantizedTest, TheLastBandOfAnFp8BlockScaleMayBeShort) {
  const CheckpointCopy copy("../quantized/fp8_block");
  copy.SetConfig(
      R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 96]}})");
  const StoredModel stored = OpenModel(copy.path(), {}).value();
  // The module is [64, 128], and has 2 x 2 scales.
  const WeightSource& source = *stored.weights;
  const std::string_view scales = source.StoredBytes(NameOf("weight"))[1];
  QuantizedRow row(*source.Info(NameOf("weight")).encoding.blocks, 128);
  for (const int output : {47, 48}) {
    uint32_t own[2];
    std::memcpy(own, &scales[output / 48 * sizeof own], sizeof own);
    source.OpenQuantized(NameOf("weight")).read(output, row);
    EXPECT_EQ(row.scales, (std::vector{own[0], own[0], own[0], own[1]}));
  }
}

TEST_F(EditedQuantizedTest, AWeightThatIsNotFiniteIsNamed) {
  const CheckpointCopy fp8("../quantized/fp8_block"), awq("../quantized/awq");
  Overwrite(fp8, "weight", "\xFF");
  EXPECT_THAT(Load(fp8), FailsWith("up_proj.weight has an infinity or a NaN in row 0"));
  Overwrite(awq, "scales", "\x01\x7C");
  EXPECT_THAT(Load(awq), FailsWith("up_proj.weight has an infinity or a NaN in row 0"));
}

TEST_F(EditedQuantizedTest, PartsThatDoNotFitEachOtherAreNamed) {
  const CheckpointCopy groups("../quantized/gptq_act_order");
  Overwrite(groups, "g_idx", "\x04");
  EXPECT_THAT(Load(groups), FailsWith("g_idx does not put 32 inputs in each of 4 groups"));

  const CheckpointCopy bias("../quantized/gptq");
  Overwrite(bias, "bias", "\x01");
  EXPECT_THAT(Load(bias), FailsWith("up_proj.bias would be left unused"));

  const CheckpointCopy width("../quantized/compressed_int4");
  Overwrite(width, "weight_shape", std::string_view("@\0\0\0\0\0\0\0\xC0", 9));
  EXPECT_THAT(Load(width), FailsWith("has 16 words for 192 inputs, which is neither 4 nor 8 bits"));

  for (const auto& [name, part] : {std::pair("awq", "qzeros"),
                                   {"gptq", "scales"},
                                   {"compressed_int4", "weight_scale"},
                                   {"compressed_int4_act_order", "weight_zero_point"},
                                   {"fp8_block", "weight_scale_inv"}}) {
    const CheckpointCopy copy(Cat("../quantized/", name));
    const std::string tensor = NameOf(part);
    copy.EditTensors([&](Tensors& tensors) { tensors.at(tensor).shape.push_back(1); });
    EXPECT_THAT(Load(copy), FailsWith(tensor + " has the shape"));
    copy.EditTensors([&](Tensors& tensors) { tensors.erase(tensor); });
    EXPECT_THAT(Load(copy), FailsWith(" is missing, but its quantised module needs it"));
  }
}

TEST_F(EditedQuantizedTest, TensorsThatContradictTheConfigAreNamed) {
  for (const auto& [name, part] :
       {std::pair("gptq_act_order", "g_idx"), {"compressed_int4_act_order", "weight_g_idx"}}) {
    const CheckpointCopy copy(Cat("../quantized/", name));
    const std::string tensor = NameOf(part);
    copy.EditTensors([&](Tensors& tensors) { tensors.erase(tensor); });
    EXPECT_THAT(Load(copy), FailsWith(tensor + " is missing"));
  }
  const CheckpointCopy copy("../quantized/gptq");
  copy.SetConfig(R"({"quantization_config": {"quant_method": "gptq", "format": "gptq_v2",
                                             "group_size": 96, "sym": true}})");
  EXPECT_THAT(Load(copy), FailsWith("qzeros is not symmetric, though config.json says so"));
}

TEST_F(EditedQuantizedTest, TheSchemeMayBeUnderItsOlderKey) {
  const CheckpointCopy copy("../quantized/compressed_int8");
  copy.SetConfig(R"({"quantization_config": null,
                     "compression_config": {"quant_method": "compressed-tensors"}})");
  EXPECT_THAT(Load(copy), IsOk());
}

TEST_F(EditedQuantizedTest, WeightsWithoutTheirConfigAreNamed) {
  const CheckpointCopy copy("../quantized/gptq");
  copy.SetConfig(R"({"quantization_config": null})");
  EXPECT_THAT(Load(copy), FailsWith("qweight is quantised, but config.json has no quantization_"));
}

TEST(QuantizationSchemeTest, AnotherSchemeIsRefusedByNameFromTheConfigAlone) {
  const auto compressed = [](std::string_view weights) {
    return Cat(R"("quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {)",
               weights, "}}}");
  };
  const std::pair<std::string, const char*> cases[] = {
      {R"("quant_method": "bitsandbytes")",
       R"(quant_method is "bitsandbytes", but only awq, gptq)"},
      {R"("bits": 4)", "quant_method is not set"},
      {R"("quant_method": "awq", "version": "gemv")", R"(version is "gemv")"},
      {R"("quant_method": "awq", "bits": 3)", "bits is 3"},
      {R"("quant_method": "awq", "group_size": 16)", "a multiple of 32 inputs"},
      {R"("quant_method": "gptq", "bits": 3)", "only with 4 or 8 bits"},
      {R"("quant_method": "gptq", "checkpoint_format": "marlin")", R"(is "marlin")"},
      {R"("quant_method": "gptq", "dynamic": {".*mlp.*": {"bits": 2}})", "bits is 2"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", R"(fmt is "e5m2")"},
      {R"("quant_method": "modelopt", "quant_algo": "NVFP4")", R"(is "NVFP4")"},
      {compressed(R"("type": "float", "num_bits": 4)"), "num_bits is 4"},
      {compressed(R"("strategy": "tensor_group")"), R"(is "tensor_group")"},
      {compressed("") + R"(, "format": "marlin-24")", R"(format is "marlin-24")"},
      {compressed("") + R"(, "sparsity_config": {"format": "sparse-24-bitmask"})", "sparse-24"},
      {compressed("") + R"(, "transform_config": {"config_groups": {}})", "rotated weights"}};
  const CheckpointCopy copy("llama");
  for (const auto& [members, message] : cases) {
    copy.SetConfig(Cat(R"({"quantization_config": {)", members, "}}"));
    EXPECT_THAT(CheckArchitecture(copy.path()),
                StatusIs(absl::StatusCode::kUnimplemented, message));
  }
  copy.SetConfig(R"({"quantization_config": null})");
  WriteFile(copy / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_THAT(CheckArchitecture(copy.path()), FailsWith(R"(quant_algo is "NVFP4")"));
}

}  // namespace
}  // namespace kvrelay::test
