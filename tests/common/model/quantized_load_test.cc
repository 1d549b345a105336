#include <cmath>
#include <fstream>
#include <map>

#include "common/model/weight_cache.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/model_loader.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;

class QuantizedLoadTest : public ::testing::Test {
 protected:
  std::unique_ptr<Model> Load(const fs::path& folder, const LoadOptions& options) {
    return LoadModel(folder, *backend_, options).value();
  }

  std::vector<float> Logits(const fs::path& folder, const LoadOptions& options) {
    const std::unique_ptr<Model> model = Load(folder, options);
    const auto store = CreateKvStore(*backend_, {}, model->info().Geometry(16, DType::kF32), 1);
    Batch batch(16);
    batch.Add(std::vector<Token>{5, 9, 4, 20, 7}, 0, std::vector<PageId>{0}, true);
    const std::span<const float> logits =
        model->Download(model->Forward(batch, *store, [](int) {}));
    return {logits.begin(), logits.end()};
  }

  std::map<fs::path, std::string> CacheFiles() const {
    std::map<fs::path, std::string> files;
    for (const auto& entry : fs::directory_iterator(cache_.path())) files[entry] = Slurp(entry);
    return files;
  }

  const std::unique_ptr<Backend> backend_ = CreateCpuBackend({}).backend;
  const fs::path tiny_ = SourcePath("models/tiny");
  const TempDir cache_;
  const LoadOptions cached_{WeightFormat::kInt4, cache_.path()};
};

double RelativeError(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

TEST_F(QuantizedLoadTest, ACheckpointThatIsOverwrittenWhileItLoadsIsRefusedAndLeavesNoCacheFile) {
  for (const LoadOptions& options : {LoadOptions{}, cached_}) {
    const CheckpointCopy copy("mistral");
    const fs::path file = copy / "model.safetensors";
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    StoredModel stored = OpenModel(copy.path(), options).value();
    std::fstream(file, std::ios::in | std::ios::out).seekp(-4, std::ios::end) << "0000";
    EXPECT_THAT(LoadModel(std::move(stored), *backend_, options),
                StatusIs(absl::StatusCode::kDataLoss, "model.safetensors was written to"));
    EXPECT_TRUE(CacheFiles().empty());
  }
}

TEST_F(QuantizedLoadTest, ACheckpointThatIsTruncatedWhileItLoadsIsNamed) {
  const CheckpointCopy copy("mistral");
  StoredModel stored = OpenModel(copy.path(), {}).value();
  fs::resize_file(copy / "model.safetensors", 0);
  EXPECT_EXIT(LoadModel(std::move(stored), *backend_, {}).IgnoreError(),
              ::testing::ExitedWithCode(1), "model.safetensors: it was truncated while in use");
}

TEST_F(QuantizedLoadTest, EveryArchitectureStaysNearItsUnquantisedLogits) {
  for (const char* name : {"llama", "mistral", "qwen2", "qwen3", "gpt2"}) {
    const fs::path folder = DataPath("models") / name;
    const std::vector<float> expected = Logits(folder, {});
    const double int8 = RelativeError(Logits(folder, {WeightFormat::kInt8}), expected);
    const double int4 = RelativeError(Logits(folder, {WeightFormat::kInt4}), expected);
    EXPECT_LT(int8, 0.06) << name;
    EXPECT_GT(int4, int8) << name;
    EXPECT_LT(int4, 0.6) << name;
  }
}

TEST_F(QuantizedLoadTest, TheFormatShowsInTheSizeAndInTheFingerprint) {
  const ModelInfo stored = Load(tiny_, {})->info();
  const ModelInfo int8 = Load(tiny_, {WeightFormat::kInt8})->info();
  const ModelInfo int4 = Load(tiny_, {WeightFormat::kInt4})->info();
  constexpr int kTable = 1024 * 128, kLayers = 3 * 147'456, kNormBytes = 7 * 128 * 4;
  EXPECT_EQ(int8.weight_bytes, (kTable + kLayers) * 8.5 / 8 + kNormBytes);
  EXPECT_EQ(int4.weight_bytes, (kTable * 8.5 + kLayers * 4.5) / 8 + kNormBytes);
  EXPECT_EQ(int4.fingerprint.weights, stored.fingerprint.weights);
  EXPECT_NE(int4.fingerprint.quantization, int8.fingerprint.quantization);
  EXPECT_EQ(int8.fingerprint.quantization, "int8-v1");
}

TEST_F(QuantizedLoadTest, ASecondLoadReadsTheCacheAndWritesNothing) {
  const std::vector<float> expected = Logits(tiny_, {WeightFormat::kInt4});
  EXPECT_EQ(Logits(tiny_, cached_), expected);
  const auto files = CacheFiles();
  EXPECT_EQ(files.size(), 2 + 3 * 4);  // The table, the calibration text and the projections.
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(2);
  for (const auto& [path, contents] : files) fs::last_write_time(path, long_ago);
  EXPECT_EQ(Logits(tiny_, cached_), expected);
  for (const auto& [path, contents] : files) {
    EXPECT_TRUE(fs::last_write_time(path) < long_ago + std::chrono::hours(1));
  }
}

TEST_F(QuantizedLoadTest, DamagedCacheFilesAreMadeAgain) {
  const std::vector<float> expected = Logits(tiny_, cached_);
  const auto files = CacheFiles();
  std::map<size_t, std::string> of_the_same_size;
  int index = 0;
  for (auto [path, contents] : files) {
    if (const auto [twin, is_first] = of_the_same_size.emplace(contents.size(), contents);
        !is_first) {
      contents = twin->second;
    } else if (++index % 2 == 0) {
      contents[100] ^= 1;
    } else {
      contents.resize(contents.size() / 2);
    }
    WriteFile(path, contents);
  }
  EXPECT_EQ(Logits(tiny_, cached_), expected);
  EXPECT_TRUE(CacheFiles() == files);
}

TEST_F(QuantizedLoadTest, ChangedWeightsAreNotServedFromTheCache) {
  const CheckpointCopy copy("llama");
  const std::vector<float> before = Logits(copy.path(), cached_);
  copy.EditTensors([](Tensors& tensors) {
    std::swap(tensors.at("model.layers.0.mlp.up_proj.weight"),
              tensors.at("model.layers.0.mlp.gate_proj.weight"));
  });
  EXPECT_NE(Logits(copy.path(), cached_), before);
  EXPECT_EQ(Logits(copy.path(), cached_), Logits(copy.path(), {WeightFormat::kInt4}));
}

TEST_F(QuantizedLoadTest, ACacheThatCannotBeWrittenIsDoneWithout) {
  WriteFile(cache_ / "file", "");
  EXPECT_EQ(Logits(tiny_, {WeightFormat::kInt4, cache_ / "file/weights"}),
            Logits(tiny_, {WeightFormat::kInt4}));
}

TEST(WeightCacheDeathTest, ItsFolderIsInTheUsersCacheAsTheHubsIs) {
  const auto print_folder = [](const char* cache_home) {
    setenv("HOME", "/home/user", 1);
    setenv("XDG_CACHE_HOME", cache_home, 1);
    std::cerr << DefaultWeightCacheFolder().string();
    _exit(0);
  };
  EXPECT_EXIT(print_folder(""), ::testing::ExitedWithCode(0), "/home/user/.cache/kvrelay/weights");
  EXPECT_EXIT(print_folder("~/c"), ::testing::ExitedWithCode(0), "/home/user/c/kvrelay/weights");
}

}  // namespace
}  // namespace kvrelay::test
