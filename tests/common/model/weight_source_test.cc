#include "common/model/weight_source.h"

#include <gtest/gtest.h>

#include <map>

#include "common/model/checkpoint.h"
#include "common/runtime/model_loader.h"
#include "tests/common/model/faulty_backend.h"
#include "tests/support/checkpoint_copy.h"

namespace kvrelay::test {
namespace {

// A copy of another source's tensors, which belongs to no file and can be edited.
class MemorySource final : public WeightSource {
 public:
  explicit MemorySource(const WeightSource& other) {
    for (const std::string& name : other.Names()) {
      const TensorInfo info = other.Info(name);
      tensors_[name] = {info, std::string(other.ReadRows(name, 0, info.num_rows()))};
    }
  }

  // Grows a matrix of 16-bit floats to this shape, with zeros.
  void Pad(const std::string& name, int num_rows, int num_cols) {
    auto& [info, bytes] = tensors_.at(name);
    std::string padded(size_t{2} * num_rows * num_cols, '\0');
    for (int64_t row = 0; row < info.num_rows(); ++row) {
      const std::string_view old = ReadRows(name, row, 1);
      old.copy(&padded[2 * row * num_cols], old.size());
    }
    info.shape = {num_rows, num_cols};
    bytes = padded;
  }

  std::vector<std::string> Names() const override {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& [name, tensor] : tensors_) names.push_back(name);
    return names;
  }
  TensorInfo Info(const std::string& name) const override { return tensors_.at(name).first; }
  std::string_view ReadRows(const std::string& name, int64_t first_row,
                            int64_t num_rows) const override {
    const std::string_view bytes = tensors_.at(name).second;
    const size_t row_bytes = bytes.size() / Info(name).num_rows();
    return bytes.substr(first_row * row_bytes, num_rows * row_bytes);
  }
  QuantizedRows OpenQuantized(const std::string&) const override { return {}; }
  std::vector<std::string_view> StoredBytes(const std::string&) const override { return {}; }
  absl::Status CheckUnchanged() const override { return absl::OkStatus(); }
  void ReleasePages() const override {}

 private:
  std::map<std::string, std::pair<TensorInfo, std::string>> tensors_;
};

class WeightSourceTest : public ::testing::Test {
 protected:
  std::vector<float> LogitsOf(Model& model) {
    const auto store = backend_.CreateKvStore(model.info().Geometry(16, DType::kF32), 1);
    Batch batch(16);
    batch.Add(std::vector<Token>{5, 9, 4}, 0, std::vector<PageId>{0}, /*wants_logits=*/true);
    const std::span<const float> logits = model.Download(model.Forward(batch, *store, [](int) {}));
    return {logits.begin(), logits.end()};
  }

  FaultyBackend backend_;
  const std::unique_ptr<Model> original_ = LoadModel(DataPath("models/llama"), backend_).value();
  StoredModel stored_ = OpenModel(DataPath("models/llama"), {}).value();
};

TEST_F(WeightSourceTest, AnySourceOfTheSameTensorsGivesTheSameModel) {
  stored_.weights = std::make_unique<MemorySource>(*stored_.weights);
  const std::unique_ptr<Model> model = LoadModel(std::move(stored_), backend_, {}).value();
  EXPECT_EQ(model->info().fingerprint, original_->info().fingerprint);
  EXPECT_EQ(LogitsOf(*model), LogitsOf(*original_));
}

// Units whose weights are all zero add nothing, so the wider model must give the same logits.
TEST_F(WeightSourceTest, EachLayerHasAFeedForwardOfItsOwnWidth) {
  constexpr int kHidden = 32, kWider = 70;
  auto source = std::make_unique<MemorySource>(*stored_.weights);
  source->Pad("model.layers.1.mlp.gate_proj.weight", kWider, kHidden);
  source->Pad("model.layers.1.mlp.up_proj.weight", kWider, kHidden);
  source->Pad("model.layers.1.mlp.down_proj.weight", kHidden, kWider);
  stored_.weights = std::move(source);
  stored_.config.layers[1].feed_forward.size = kWider;
  const std::unique_ptr<Model> model = LoadModel(std::move(stored_), backend_, {}).value();
  const std::vector<float> expected = LogitsOf(*original_);

  model->Reserve({.num_rows = 3, .num_sequences = 1, .num_pages = 1});
  backend_.num_allocations = 0;
  EXPECT_EQ(LogitsOf(*model), expected);
  EXPECT_EQ(backend_.num_allocations, 0);
}

TEST(CheckpointSourceTest, ATensorIsSlicedAlongItsFirstDimension) {
  const TempDir folder;
  WriteFile(folder / "model.safetensors",
            SafetensorsFile(R"({"a": {"dtype": "I16", "shape": [3, 2], "data_offsets": [0, 12]}})",
                            "aabbccddeeff"));
  const Checkpoint checkpoint = Checkpoint::Open(folder.path()).value();
  EXPECT_EQ(checkpoint.Names(), std::vector<std::string>{"a"});
  EXPECT_EQ(checkpoint.Info("a"), (TensorInfo{{"I16", std::nullopt}, {3, 2}}));
  EXPECT_EQ(checkpoint.ReadRows("a", 1, 1), "ccdd");
  EXPECT_EQ(checkpoint.ReadRows("a", 1, 2), "ccddeeff");
}

}  // namespace
}  // namespace kvrelay::test
