#include <fcntl.h>
#include <unistd.h>

#include <future>
#include <map>

#include "common/model/calibration/calibrate.h"
#include "common/model/calibration/calibration_progress.h"
#include "common/runtime/model_loader.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;

using CalibratedBytes = std::map<std::string, std::vector<std::byte>>;

CalibratedBytes CalibrateFolder(const fs::path& folder, const CpuOptions& options,
                                const fs::path& spill_folder = "") {
  const StoredModel stored = OpenModel(folder, {}).value();
  WeightCache no_cache("");
  CalibratedBytes result;
  EXPECT_OK(Calibrate(stored.config, *stored.weights, options, {no_cache, "", spill_folder},
                      [&](const WeightRequest& request, const QuantizedMatrix& matrix) {
                        result[request.tensors[0].name].assign(matrix.data,
                                                               matrix.data + matrix.size_bytes());
                        return absl::OkStatus();
                      }));
  const bool has_layer_inputs = stored.config.layer_inputs.size > 0;
  size_t num_projections = has_layer_inputs ? 1 + 2 * stored.config.num_layers() : 0;
  for (const LayerConfig& layer : stored.config.layers) {
    num_projections += 2 + 2 * std::max(1, layer.feed_forward.routing.num_experts);
    if (layer.feed_forward.shared != SharedMlp::kNone) num_projections += 2;
  }
  EXPECT_EQ(result.size(), num_projections);
  return result;
}

std::string Int4Quantization(const fs::path& folder, const fs::path& cache = "") {
  const std::unique_ptr<Backend> backend = CreateCpuBackend({}).backend;
  return LoadModel(folder, *backend, {WeightFormat::kInt4, cache})
      .value()
      ->info()
      .fingerprint.quantization;
}

TEST(CalibrationTest, EveryArchitectureGetsTheSameBytesOnAnyNumberOfThreads) {
  for (const auto& entry : fs::directory_iterator(DataPath("models"))) {
    if (!fs::exists(entry.path() / "config.json")) continue;
    EXPECT_TRUE(CalibrateFolder(entry, {.num_threads = 1}) ==
                CalibrateFolder(entry, {.num_threads = 3}))
        << entry;
  }
}

TEST(CalibrationTest, EveryCpuTargetButAmxsBf16GivesTheSameBytes) {
  for (const fs::path& folder :
       {SourcePath("models/tiny"), DataPath("models/gpt2"), DataPath("models/gemma2"),
        DataPath("models/qwen3_moe"), DataPath("models/gpt_oss"), DataPath("models/qwen3_5_moe"),
        DataPath("models/gemma4_text")}) {
    const CalibratedBytes expected = CalibrateFolder(folder, {});
    for (const std::string& target : CpuTargets()) {
      if (target == "amx_bf16") continue;
      EXPECT_TRUE(CalibrateFolder(folder, {.target = target}) == expected) << folder << target;
    }
  }
}

TEST(CalibrationTest, ARoughModelOnDiskChangesNoByteAndIsRemoved) {
  const TempDir folder;
  const fs::path llama = DataPath("models/llama");
  EXPECT_TRUE(CalibrateFolder(llama, {}, folder / "spill") == CalibrateFolder(llama, {}));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

// Caches trust the version: when this digest changes, kCalibratedInt4Version must too.
TEST(CalibrationTest, GivesTheBytesOfItsVersion) {
  EXPECT_EQ(Int4Quantization(SourcePath("models/tiny")), "int4-v3-87e03850");
}

TEST(CalibrationTest, AnExpertThatNoTokenChoosesIsQuantisedToo) {
  const CheckpointCopy copy("mixtral");
  copy.SetConfig(R"({"num_experts_per_tok": 1})");
  // With equal scores, every token chooses the first expert.
  const std::string zeros(4096, '\0');
  copy.EditTensors([&](Tensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      if (name.ends_with(".gate.weight")) tensor.bytes = {zeros.data(), tensor.bytes.size()};
    }
  });
  EXPECT_TRUE(CalibrateFolder(copy.path(), {}).contains("layers.1.mlp.experts.3.down_proj.weight"));
}

TEST(CalibrationTest, AContextOfAFewTokensIsEnough) {
  for (const char* limit : {"1", "2", "7"}) {
    const CheckpointCopy copy("llama");
    copy.SetConfig(Cat(R"({"bos_token_id": 1, "max_position_embeddings": )", limit, "}"));
    CalibrateFolder(copy.path(), {});
  }
}

TEST(CalibrationTest, SettingsThatChangeTheResultAreNotServedFromTheCache) {
  const TempDir cache;
  const CheckpointCopy copy("llama");
  std::string previous = Int4Quantization(copy.path(), cache.path());
  for (const char* setting : {R"({"bos_token_id": 77})", R"({"rms_norm_eps": 0.01})"}) {
    copy.SetConfig(setting);
    const std::string cached = Int4Quantization(copy.path(), cache.path());
    EXPECT_NE(cached, previous) << setting;
    EXPECT_EQ(cached, Int4Quantization(copy.path())) << setting;
    previous = cached;
  }
}

TEST(CalibrationTest, AnInterruptedCalibrationResumesToTheSameWeights) {
  const TempDir cache;
  const fs::path tiny = SourcePath("models/tiny");
  const std::string expected = Int4Quantization(tiny, cache.path());
  for (const auto& entry : fs::directory_iterator(cache.path())) {
    if (entry.path().filename().string().find("layers.2.") != std::string::npos) fs::remove(entry);
  }
  EXPECT_EQ(Int4Quantization(tiny, cache.path()), expected);
}

TEST(CalibrationTest, ALoadWaitsForAnotherThatIsCalibratingAndUsesItsResult) {
  const TempDir finished, shared;
  const fs::path llama = DataPath("models/llama");
  const std::string expected = Int4Quantization(llama, finished.path());
  std::string key;
  for (const auto& entry : fs::directory_iterator(finished.path())) {
    if (entry.path().extension() == ".text") key = entry.path().stem();
  }
  // A calibration would write the text again.
  fs::remove(finished / (key + ".text"));

  std::shared_ptr<void> lock = WeightCache(shared.path()).Lock(key);
  auto waiter = std::async(std::launch::async, Int4Quantization, llama, shared.path());
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  fs::copy(finished.path(), shared.path());
  lock.reset();
  EXPECT_EQ(waiter.get(), expected);
  EXPECT_FALSE(fs::exists(shared / (key + ".text")));
}

TEST(CalibrationProgressTest, ATerminalGetsABarOnceTheWorkHasTakenASecond) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_EQ(unlockpt(terminal), 0);
  std::FILE* const out = std::fopen(ptsname(terminal), "w");
  {
    const TimePoint start = Clock::now();
    CalibrationProgress progress(out, start);
    progress.Update(0.1, start + std::chrono::milliseconds(500));
    progress.Update(0.5, start + std::chrono::seconds(2));
  }
  std::fclose(out);
  std::string shown;
  for (char next = 0; read(terminal, &next, 1) == 1;) shown += next;
  close(terminal);
  EXPECT_EQ(shown, "\rcalibrating int4 weights [########        ] 50% after 2 s\033[K\r\n");
}

}  // namespace
}  // namespace kvrelay::test
