// Version 2 of the state dict, whose layers differ. tools/make_state_v2_samples.py describes the
// samples.
#include <functional>
#include <map>

#include "common/format/kv_block.h"
#include "common/format/state_file.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr LayerShape kSampleRecurrent = {
    .recurrent = {
        .num_heads = 2, .key_dim = 1, .value_dim = 3, .num_conv_rows = 2, .num_channels = 4}};
constexpr int kSampleStateBytes = 14 * 4;

std::filesystem::path SamplePath(const std::string& format) {
  return SourcePath("tests/data/state/v2/" + format + ".safetensors");
}

StateFile OpenSample(const std::string& format) {
  return StateFile::Open(SamplePath(format)).value();
}

// Reads a block whose elements have the type `dtype`.
std::vector<float> ReadValues(const StateFile& file, int layer, SlotRange slots, DType dtype) {
  std::string block;
  EXPECT_OK(file.Read(layer, slots, block));
  std::vector<float> values(block.size() / SizeOf(dtype));
  Convert(block.data(), dtype, values.data(), DType::kF32, std::ssize(values));
  return values;
}

// The contents of a safetensors file, for a test to compare or to change.
struct RawFile {
  struct Tensor {
    std::string dtype;
    Shape shape;
    std::string bytes = {};  // Zeros if it is empty.
    bool operator==(const Tensor&) const = default;
  };

  explicit RawFile(const std::filesystem::path& path) {
    const std::string bytes = Slurp(path);
    const Safetensors contents = ParseSafetensors(bytes).value();
    metadata = contents.metadata;
    metadata.erase("checksums");
    for (const auto& [name, tensor] : contents.tensors) {
      tensors[name] = {tensor.dtype, tensor.shape, {tensor.bytes.data(), tensor.bytes.size()}};
    }
  }

  absl::StatusOr<StateFile> SaveAndOpen(const std::filesystem::path& path) const {
    std::vector<TensorSpec> specs;
    for (const auto& [name, tensor] : tensors) specs.push_back({name, tensor.dtype, tensor.shape});
    const auto writer = TensorFileWriter::Create(path, specs, metadata).value();
    for (const auto& [name, tensor] : tensors) EXPECT_OK(writer->Write(name, 0, tensor.bytes));
    EXPECT_OK(writer->Commit());
    return StateFile::Open(path);
  }

  Metadata metadata;
  std::map<std::string, Tensor> tensors;
};

void CopyStateFile(const StateFile& file, const std::filesystem::path& path) {
  StateFileWriter writer = StateFileWriter::Create(path, file.manifest()).value();
  const Coverage coverage(file.manifest());
  std::string block;
  for (int layer = 0; layer < file.manifest().geometry.num_layers; ++layer) {
    for (const SlotRange slots : coverage.used(layer)) {
      ASSERT_OK(file.Read(layer, slots, block));
      ASSERT_OK(writer.Write(layer, slots.begin, slots.size(), block));
    }
  }
  ASSERT_OK(writer.Commit());
}

TEST(StateLayersTest, BothSamplesHaveTheSameLayersAndBlocks) {
  for (const std::string format : {"paged", "dense"}) {
    SCOPED_TRACE(format);
    const StateFile file = OpenSample(format);
    const KvGeometry& geometry = file.manifest().geometry;
    EXPECT_THAT(geometry.layers,
                ElementsAre(kSampleRecurrent, LayerShape{2, 2}, LayerShape{1, 3}, LayerShape()));
    EXPECT_EQ(geometry.dtype, DType::kF16);
    EXPECT_THAT(ReadValues(file, 0, {2, 3}, DType::kF32),
                ElementsAre(17, 18, 19, 20, 21, 22, 23, 24, 113, 114, 115, 116, 117, 118));
    EXPECT_THAT(ReadValues(file, 1, {2, 3}, DType::kF16),
                ElementsAre(209, 210, 211, 212, 309, 310, 311, 312));
    EXPECT_THAT(ReadValues(file, 2, {1, 2}, DType::kF16),
                ElementsAre(404, 405, 406, 504, 505, 506));
  }
}

TEST(StateLayersTest, TheSamplesAreWrittenBackAsTheyWere) {
  const TempDir folder;
  for (const std::string format : {"paged", "dense"}) {
    CopyStateFile(OpenSample(format), folder / format);
    EXPECT_TRUE(RawFile(folder / format).tensors == RawFile(SamplePath(format)).tensors) << format;
  }
  Metadata ours = RawFile(folder / "paged").metadata,
           theirs = RawFile(SamplePath("paged")).metadata;
  // The two writers space their JSON differently.
  ours.erase("fingerprint");
  theirs.erase("fingerprint");
  EXPECT_EQ(ours, theirs);
}

TEST(StateLayersTest, AFileWhoseLayersAreAlikeIsUniformAndIsWrittenAsVersion1) {
  const TempDir folder;
  const std::filesystem::path original = SourcePath("tests/data/state/v1/int8.safetensors");
  RawFile raw(original);
  raw.metadata["version"] = "2";
  raw.metadata.erase("num_heads");
  raw.metadata.erase("head_dim");
  const StateFile file = raw.SaveAndOpen(folder / "2").value();
  EXPECT_TRUE(file.manifest().geometry.is_uniform());
  CopyStateFile(file, folder / "1");
  EXPECT_TRUE(Slurp(folder / "1") == Slurp(original));
}

TEST(StateLayersTest, AnInt8FileKeepsItsRecurrentStateInF32) {
  const TempDir folder;
  KvGeometry geometry{.page_size = 2, .dtype = DType::kInt8};
  LayerShape without_conv = kSampleRecurrent;
  without_conv.recurrent.num_conv_rows = 0;
  geometry.SetLayers({without_conv, {1, 3}});
  const StateManifest manifest = OneSequence({}, geometry, std::vector<Token>{5}, {});
  StateFileWriter writer = StateFileWriter::Create(folder / "f", manifest).value();
  ASSERT_OK(writer.Write(0, 0, 1, BytesOf(std::vector<float>{1, 2, 3, 4, 5, 6})));
  ASSERT_OK(writer.Write(1, 0, 1, "kkkvvvKKKKVVVV"));
  ASSERT_OK(writer.Commit());
  EXPECT_THAT(ReadValues(StateFile::Open(folder / "f").value(), 0, {0, 1}, DType::kF32),
              ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(RawFile(folder / "f").tensors.at("layers.1.k_scale").bytes.substr(0, 4), "KKKK");
}

TEST(StateLayersTest, AFileThatContradictsItselfIsRefusedByName) {
  const TempDir folder;
  const auto open = [&](const std::function<void(RawFile&)>& change) {
    RawFile raw(SamplePath("dense"));
    change(raw);
    return raw.SaveAndOpen(folder / "f").status();
  };
  const auto with_metadata = [&](const char* key, const char* value) {
    return open([&](RawFile& raw) { raw.metadata[key] = value; });
  };
  const auto with_tensor = [&](const char* name, const char* dtype, const Shape& shape) {
    return open([&](RawFile& raw) { raw.tensors[name] = {dtype, shape}; });
  };
  const auto without_tensor = [&](const char* name) {
    return open([&](RawFile& raw) { raw.tensors.erase(name); });
  };
  EXPECT_OK(with_tensor("notes", "F32", {1}));
  EXPECT_THAT(open([](RawFile& raw) { raw.metadata.erase("num_layers"); }),
              FailsWith("as num_layers"));
  EXPECT_THAT(with_metadata("num_layers", "2000000000"), FailsWith("num_layers must be from"));
  EXPECT_THAT(with_metadata("num_layers", "2"), FailsWith("a tensor layers.2.k_cache"));
  EXPECT_THAT(with_metadata("num_layers", "1"), FailsWith("none of its layers has keys"));
  EXPECT_THAT(with_metadata("head_dim", "2"), FailsWith("version 2 has no head_dim"));
  EXPECT_THAT(with_metadata("version", "1"), FailsWith("no tensor layers.0.k_cache"));
  EXPECT_THAT(without_tensor("layers.0.conv_state"), FailsWith("no tensor layers.0.conv_state"));
  EXPECT_THAT(without_tensor("layers.2.k_cache"), FailsWith("a tensor layers.2.v_cache"));
  EXPECT_THAT(with_tensor("layers.3.ssm_state", "F32", {3}), FailsWith("layers.3.ssm_state"));
  EXPECT_THAT(with_tensor("layers.1.conv_state", "F32", {3, 2, 4}),
              FailsWith("a tensor layers.1.conv_state"));
  EXPECT_THAT(with_tensor("layers.0.conv_state", "F16", {3, 2, 4}), FailsWith("is F16"));
  EXPECT_THAT(with_tensor("layers.0.conv_state", "F32", {2, 2, 4}), FailsWith("not F32 [3, 2, 4]"));
  EXPECT_THAT(with_tensor("layers.0.conv_state", "F32", {3, 8}), FailsWith("three dimensions"));
  EXPECT_THAT(with_tensor("layers.0.recurrent_state", "F32", {0, 2, 1024, 1024}),
              FailsWith("layer 0: its recurrent state has 8388640 bytes"));
  EXPECT_THAT(with_tensor("layers.2.k_cache", "F16", {3, 1, 2, 3}),
              FailsWith("not F16 [3, 1, 3, 3]"));
}

TEST(StateLayersTest, ARecurrentLayerHasOneBlockForEachSequenceThatIsNotEmpty) {
  Coverage coverage(OpenSample("paged").manifest());
  EXPECT_THAT(coverage.used(0), ElementsAre(SlotRange{0, 1}, SlotRange{2, 3}));
  EXPECT_THAT(coverage.used(2), ElementsAre(SlotRange{0, 3}));
  EXPECT_THAT(coverage.used(3), IsEmpty());
  ASSERT_OK(coverage.Add(1, 0, 3, 48));
  EXPECT_THAT(coverage.Add(2, 0, 3, 48), FailsWith("wrong size"));
  ASSERT_OK(coverage.Add(2, 0, 3, 36));
  EXPECT_THAT(coverage.Add(3, 0, 1, 0), FailsWith("out of place"));

  EXPECT_THAT(coverage.Add(0, 0, 1, kSampleStateBytes / 2), FailsWith("wrong size"));
  EXPECT_THAT(coverage.Add(0, 0, 2, kSampleStateBytes), FailsWith("out of place"));
  ASSERT_OK(coverage.Add(0, 0, 1, kSampleStateBytes));
  for (const int sequence : {-1, 0, 1, 3}) {
    EXPECT_THAT(coverage.Add(0, sequence, 1, kSampleStateBytes), FailsWith("out of place"));
  }
  EXPECT_THAT(coverage.CheckComplete(), FailsWith("layer 0 has 1 of its 2 recurrent states"));
  ASSERT_OK(coverage.Add(0, 2, 1, kSampleStateBytes));
  EXPECT_OK(coverage.CheckComplete());
}

TEST(StateLayersTest, SizesCountEachLayerByItsOwnShape) {
  EXPECT_EQ(KvBytesOf(OpenSample("paged").manifest()), 4 * (16 + 12) + 3 * kSampleStateBytes);
  EXPECT_EQ(SlotsPerChunk(LayerShape{2, 64}, DType::kF16), 2048);
  EXPECT_EQ(SlotsPerChunk(kSampleRecurrent, DType::kF16), 1);
}

TEST(StateLayersTest, LayersAreDescribedByKind) {
  KvGeometry geometry{.num_layers = 30, .num_heads = 3, .head_dim = 64};
  EXPECT_EQ(DescribeLayers(geometry), "30 layers of 3 KV heads of 64");
  geometry.SetLayers({{1, 8}, kSampleRecurrent, {1, 8}, {}});
  EXPECT_EQ(DescribeLayers(geometry),
            "4 layers (2 of 1 KV heads of 8, 1 of 2 recurrent heads of 1x3 and a convolution state "
            "of 2x4, 1 without KV)");
}

}  // namespace
}  // namespace kvrelay::test
