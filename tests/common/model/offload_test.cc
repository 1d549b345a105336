#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <thread>

#include "common/base/file.h"
#include "common/base/file_lock.h"
#include "common/model/offload_folder.h"
#include "common/runtime/model_loader.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/mix.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/expected_logits.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ExitedWithCode;
using ::testing::HasSubstr;
using ::testing::KilledBySignal;
using ::testing::ThrowsMessage;

// With an empty folder, the weights stay in memory.
std::unique_ptr<Backend> CpuBackend(const fs::path& folder, const std::string& target = "") {
  CpuOptions options{.target = target};
  if (!folder.empty()) options.weight_store = OpenOffloadFolder(folder).value();
  return CreateCpuBackend(options).backend;
}

absl::StatusOr<std::vector<float>> SomeLogits(const fs::path& path, Backend& backend,
                                              const LoadOptions& options = {}) {
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Model> model, LoadModel(path, backend, options));
  const auto store = backend.CreateKvStore(model->info().Geometry(16, DType::kF32), 1);
  Batch batch(16);
  batch.Add(std::vector<Token>{5, 60, 7}, 0, std::vector<PageId>{0}, /*wants_logits=*/true);
  const std::span<const float> logits = model->Download(model->Forward(batch, *store, [](int) {}));
  return std::vector(logits.begin(), logits.end());
}

std::map<fs::path, fs::file_time_type> PackedFiles(const fs::path& folder) {
  std::map<fs::path, fs::file_time_type> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename() != "kvrelay.lock") files[entry.path()] = entry.last_write_time();
  }
  return files;
}

TEST(OffloadTest, ChangesNoBitWhateverElseSharesTheFolder) {
  const TempDir folder;
  for (const std::string& target : CpuTargets()) {
    for (const char* name : {"llama", "mistral", "gpt2"}) {
      const fs::path path = DataPath("models") / name;
      const std::unique_ptr<Backend> mapped = CpuBackend(folder.path(), target);
      EXPECT_LT(ExpectedLogits(path).ErrorOn(*mapped), kLogitTolerance) << target << name;
      for (const auto format :
           {WeightFormat::kAsStored, WeightFormat::kInt8, WeightFormat::kInt4}) {
        EXPECT_EQ(SomeLogits(path, *mapped, {format}).value(),
                  SomeLogits(path, *CpuBackend("", target), {format}).value())
            << target << name << NameOf(format);
      }
    }
  }
}

TEST(OffloadTest, ASecondStartWritesNothingAndOtherWeightsGetFilesOfTheirOwn) {
  const TempDir folder;
  const CheckpointCopy llama("llama");
  ASSERT_OK(SomeLogits(llama.path(), *CpuBackend(folder.path())));
  const auto files = PackedFiles(folder.path());
  EXPECT_EQ(files.size(), 2 + 2 * 4);  // the two tables, and four matrices a layer
  ASSERT_OK(SomeLogits(llama.path(), *CpuBackend(folder.path())));
  EXPECT_EQ(PackedFiles(folder.path()), files);

  std::string head;
  llama.EditTensors([&](Tensors& tensors) {
    head = tensors.at("lm_head.weight").bytes;
    head[head.size() - 2] ^= 1;
    tensors.at("lm_head.weight").bytes = head;
  });
  ASSERT_OK(SomeLogits(llama.path(), *CpuBackend(folder.path())));
  EXPECT_EQ(PackedFiles(folder.path()).size(), files.size() + 1);
}

TEST(OffloadTest, DamagedFilesAreWrittenAgain) {
  const TempDir folder;
  const fs::path path = DataPath("models/llama");
  const std::vector<float> expected = SomeLogits(path, *CpuBackend(folder.path())).value();
  int count = 0;
  for (const auto& [file, time] : PackedFiles(folder.path())) {
    std::string bytes = Slurp(file);
    bytes[1] ^= 0x40;
    WriteFile(file, ++count % 2 == 0 ? bytes : bytes.substr(0, bytes.size() / count - 1));
  }
  EXPECT_EQ(SomeLogits(path, *CpuBackend(folder.path())).value(), expected);
}

TEST(OffloadTest, ADiskThatTakesNoMoreIsNamedAndLeftWithNoPartOfAFile) {
  const TempDir folder;
  const auto load = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{10'000, 10'000};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::cerr << SomeLogits(DataPath("models/llama"), *CpuBackend(folder.path())).status();
    _exit(0);
  };
  EXPECT_EXIT(load(), ExitedWithCode(0), "--offload-dir: cannot write to .*: File too large");
  EXPECT_THAT(PackedFiles(folder.path()), ::testing::IsEmpty());
}

TEST(OffloadTest, AFolderThatCannotBeMadeIsNamed) {
  const TempDir folder;
  WriteFile(folder / "file", "");
  EXPECT_THAT(OpenOffloadFolder(folder / "file/below"), FailsWith("file/below: Not a directory"));
}

class OffloadFolderTest : public ::testing::Test {
 protected:
  // Keeps `text`, calling `midway` between its halves if it has to be written.
  std::string Keep(std::string_view text, const std::function<void()>& midway,
                   Duration timeout = std::chrono::minutes(1)) const {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
    const auto pack = [&](const WeightStore::Sink& sink) {
      sink(bytes.first(bytes.size() / 2));
      midway();
      sink(bytes.subspan(bytes.size() / 2));
    };
    const auto kept = OpenOffloadFolder(folder_.path(), timeout)
                          .value()
                          ->GetOrPack({"text", {bytes}, std::ssize(bytes)}, pack);
    return {reinterpret_cast<const char*>(kept.get()), text.size()};
  }

  const TempDir folder_;
};

TEST_F(OffloadFolderTest, WorkersThatStartTogetherWriteEachMatrixOnce) {
  // Abseil fills a table on first use, under a guard that ThreadSanitizer cannot see.
  absl::ErrnoToStatus(ENOENT, "").IgnoreError();
  std::atomic<int> num_written = 0;
  const auto dawdle = [&] {
    ++num_written;
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  };
  std::vector<std::jthread> workers;
  for (const char* text : {"first", "second", "first", "second", "third", "first"}) {
    workers.emplace_back([&, text] { EXPECT_EQ(Keep(text, dawdle), text); });
  }
  workers.clear();
  EXPECT_EQ(num_written, 3);
}

TEST_F(OffloadFolderTest, WhatAKilledWriterLeavesIsDeletedOnceItIsOld) {
  EXPECT_EXIT(Keep("a longer text", [] { raise(SIGKILL); }), KilledBySignal(SIGKILL), "");
  const fs::path draft = PackedFiles(folder_.path()).begin()->first;
  EXPECT_EQ(Slurp(draft), "a long");
  fs::last_write_time(draft, fs::last_write_time(draft) - std::chrono::hours(1));
  EXPECT_EQ(Keep("text", [] {}), "text");
  EXPECT_EQ(PackedFiles(folder_.path()).size(), 1);
}

TEST_F(OffloadFolderTest, WritersWhoseLocksExcludeNobodyKeepOutOfEachOthersFiles) {
  const auto intrude = [&] {
    fs::remove(folder_ / "kvrelay.lock");  // so that the second writer locks another file
    EXPECT_EQ(Keep("second", [] {}), "second");
  };
  EXPECT_EQ(Keep("first", intrude), "first");
}

TEST_F(OffloadFolderTest, NothingIsKeptOfASourceThatChangesWhileItIsPacked) {
  std::string text = "before";
  EXPECT_THAT([&] { Keep(text, [&] { text[5] = '!'; }); },
              ThrowsMessage<std::runtime_error>(HasSubstr("was written to")));
  EXPECT_THAT(PackedFiles(folder_.path()), ::testing::IsEmpty());
}

TEST_F(OffloadFolderTest, AStuckWriterHoldsUpOnlyThoseWhoMustWriteAndNotForEver) {
  Keep("old", [] {});
  FileLock stuck(folder_ / "kvrelay.lock");
  ASSERT_TRUE(stuck.TryAcquire().value());
  const auto keep = [&](const char* text) {
    return Keep(
        text, [] {}, std::chrono::milliseconds(20));
  };
  EXPECT_EQ(keep("old"), "old");
  EXPECT_THAT([&] { keep("new"); }, ThrowsMessage<std::runtime_error>(HasSubstr("kvrelay.lock")));
}

// Sanitizers need more memory of their own than the cap allows.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

constexpr int64_t kCapBytes = 32 << 20;

bool WriteSetting(const fs::path& path, int64_t value) {
  std::ofstream file(path, std::ios::in | std::ios::out);  // which creates nothing
  return static_cast<bool>(file << value << std::flush);
}

// A memory cgroup within the process's own, where the system allows one.
class Cgroup {
 public:
  Cgroup() {
    std::ifstream lines("/proc/self/cgroup");
    for (std::string line; !is_capped_ && std::getline(lines, line);) {
      const std::string name = Cat(line.substr(line.rfind(':') + 1), "/kvrelay-test-", getpid());
      if (line.find(":memory:") != std::string::npos) {
        Create("/sys/fs/cgroup/memory" + name, "memory.limit_in_bytes", "memory.swappiness");
      } else if (line.starts_with("0::") && fs::exists("/sys/fs/cgroup/cgroup.controllers")) {
        Create("/sys/fs/cgroup" + name, "memory.max", "memory.swap.max");
      }
    }
  }
  ~Cgroup() { rmdir(path_.c_str()); }

  bool is_capped() const { return is_capped_; }
  bool Join() const { return WriteSetting(path_ / "cgroup.procs", getpid()); }

 private:
  void Create(const fs::path& path, const char* limit, const char* swap) {
    std::error_code error;
    if (!fs::create_directory(path, error)) return;
    path_ = path;
    is_capped_ = WriteSetting(path / limit, kCapBytes) && WriteSetting(path / swap, 0);
  }

  fs::path path_;
  bool is_capped_ = false;
};

// The llama checkpoint, so deep and wide that the weights take three times the cap. Packing holds
// whole panels, so the depth keeps one to 4 MiB on the widest target, as in the largest real
// models.
class MemoryCapTest : public ::testing::Test {
 protected:
  static constexpr int64_t kNumLayers = 8;
  static constexpr int64_t kMlpSize = 3 * kCapBytes / (kNumLayers * 3 * 32 * 2);

  MemoryCapTest() {
    // Bytes of bf16 values near 0.01, of either sign. Each tensor starts at its own place.
    std::string noise(2 * 32 * kMlpSize + 1000, '\0');
    for (size_t i = 0; i < noise.size(); ++i) {
      noise[i] = static_cast<char>(i % 2 == 0 ? Mix(i) & 0x7F : (Mix(i) & 0x80) | 0x3C);
    }
    model_.SetConfig(Cat(R"({"intermediate_size": )", kMlpSize, "}"));
    model_.SetConfig(Cat(R"({"num_hidden_layers": )", kNumLayers, "}"));
    model_.EditTensors([&](Tensors& tensors) {
      constexpr std::string_view kFirstLayer = "model.layers.0.";
      for (const auto& [name, tensor] : Tensors(tensors)) {
        if (!name.starts_with(kFirstLayer)) continue;
        for (int layer = 1; layer < kNumLayers; ++layer) {
          tensors[Cat("model.layers.", layer, ".", name.substr(kFirstLayer.size()))] = tensor;
        }
      }
      size_t start = 0;
      for (auto& [name, tensor] : tensors) {
        if (name.find(".mlp.") == std::string::npos) continue;
        std::ranges::replace(tensor.shape, 40, kMlpSize);
        tensor.bytes = std::string_view{noise}.substr(start += 2, 2 * 32 * kMlpSize);
      }
    });
    expected_ = SomeLogits(model_.path(), *CpuBackend("")).value();
  }

  ~MemoryCapTest() override { fs::remove_all(folder_); }

  // Exits with 0 if the logits are right.
  void RunAndExit(Backend& backend) const {
    const auto logits = SomeLogits(model_.path(), backend);
    std::cerr << logits.status();
    _exit(logits.ok() && *logits == expected_ ? 0 : 1);
  }

  const CheckpointCopy model_{"llama"};
  std::vector<float> expected_;
  // Not under /tmp, which may be in memory.
  const fs::path folder_ = ProgramPath(Cat("../offload-test-", getpid()));
};

TEST_F(MemoryCapTest, AModelLargerThanTheDataLimitRunsOnlyIfOffloaded) {
  const auto run = [&](const fs::path& folder) {
    const std::unique_ptr<Backend> backend = CpuBackend(folder);
    const std::string status = ReadFile("/proc/self/status").value();
    const rlim_t used_bytes = 1024 * std::stoll(status.substr(status.find("VmData:") + 7));
    const rlimit limit{used_bytes + kCapBytes, used_bytes + kCapBytes};
    setrlimit(RLIMIT_DATA, &limit);
    RunAndExit(*backend);
  };
  EXPECT_EXIT(run(""), ExitedWithCode(1), "does not fit in the memory.*--offload-dir");
  EXPECT_EXIT(run(folder_), ExitedWithCode(0), "");
}

TEST_F(MemoryCapTest, AModelLargerThanItsCgroupRunsOnlyIfOffloaded) {
  const Cgroup cgroup;
  if (!cgroup.is_capped()) GTEST_SKIP() << "this process may not make a memory cgroup";
  const auto run = [&](const fs::path& folder) {
    if (cgroup.Join()) RunAndExit(*CpuBackend(folder));
  };
  EXPECT_EXIT(run(""), KilledBySignal(SIGKILL), "");
  EXPECT_EXIT(run(folder_), ExitedWithCode(0), "");
}

#endif

}  // namespace
}  // namespace kvrelay::test
