// Workers under the default --device and --kv-dtype, on an emulated GPU that is absent or faulty.
#include <csignal>

#include "common/format/safetensors.h"
#include "tests/cuda/processes.h"
#include "tests/end_to_end/loopback.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// `fault` is one of those of emulation/device.h.
Child SpawnWithFault(const std::string& fault, Words arguments = {}) {
  arguments.insert(arguments.end(), {"--kv-memory", "1MiB", "--state-dir", "off"});
  return Spawn(EmulatedPath("kvrelay-decode"), std::move(arguments),
               {"CUDA_VISIBLE_DEVICES=0", "KVRELAY_EMULATED_GPU=" + fault});
}

std::string MetricsOf(const Child& worker) {
  return HttpGet(ParseAddress(AwaitAddress(worker, "http")).value(), "/metrics");
}

v1::Choice AnswerOf(const Child& worker) {
  return Client::Connect(AwaitAddress(worker))->Generate(Question()).value().choices(0);
}

TEST(GpuFaultsTest, AGpuThatIsPresentButUnusableStopsTheStartWithTheCause) {
  for (const auto& [fault, cause] : {std::pair{"old_driver", "driver is for CUDA 11.4"},
                                     {"wrong_products", "failed its check"}}) {
    const Outcome outcome = SpawnWithFault(fault).Wait();
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(cause), HasSubstr("--device cpu")));
  }
}

TEST(GpuFaultsTest, TheCpuServesIfThereIsNoGpuOrNoneIsWantedAndTheMetricsSaySo) {
  constexpr char kOnTheCpu[] = "kvrelay_device_layers{device=\"cpu-";
  EXPECT_THAT(MetricsOf(SpawnWithFault("absent")), HasSubstr(kOnTheCpu));
  EXPECT_THAT(MetricsOf(SpawnWithFault("old_driver", {"--device", "cpu"})), HasSubstr(kOnTheCpu));
  EXPECT_THAT(MetricsOf(SpawnWithFault("old_driver", {"--gpu-layers", "0"})), HasSubstr(kOnTheCpu));
  EXPECT_THAT(MetricsOf(SpawnWithFault("", {"--gpu-layers", "2"})),
              AllOf(HasSubstr(kOnTheCpu), HasSubstr("device_layers{device=\"cuda-sm80\"} 2")));
}

TEST(GpuFaultsTest, AFailedCaptureFallsBackToLaunchesWithTheSameAnswer) {
  const v1::Choice expected = AnswerOf(SpawnWithFault(""));
  for (const char* fault : {"launch", "end", "instantiation"}) {
    Child worker = SpawnWithFault(fault);
    ExpectClose(AnswerOf(worker), expected);
    kill(worker.pid(), SIGTERM);
    const Outcome outcome = worker.Wait();
    EXPECT_EQ(outcome.exit_code, 0);
    EXPECT_THAT(outcome.err, HasSubstr("cannot record a CUDA graph")) << fault;
  }
}

// Multiplies layer 0's values by 2^20 and its output projection by 2^-20, which changes no logit.
void WriteModelWithHugeValues(const TempDir& folder) {
  std::filesystem::copy(SourcePath("models/tiny"), folder.path());
  std::string file = Slurp(folder / "model.safetensors");
  const Safetensors parsed = ParseSafetensors(file).value();
  for (const auto& [name, factor] : {std::pair{"v_proj", 0x1p20F}, {"o_proj", 0x1p-20F}}) {
    const std::string_view bytes =
        parsed.tensors.at(Cat("model.layers.0.self_attn.", name, ".weight")).bytes;
    std::vector<float> values(bytes.size() / SizeOf(DType::kBF16));
    Convert(bytes.data(), DType::kBF16, values.data(), DType::kF32, values.size());
    for (float& value : values) value *= factor;
    Convert(values.data(), DType::kF32, &file[bytes.data() - file.data()], DType::kBF16,
            values.size());
  }
  WriteFile(folder / "model.safetensors", file);
}

TEST(GpuFaultsTest, ABf16ModelsCacheHoldsValuesBeyondF16ByDefaultAndAnF16CacheRefusesThem) {
  const TempDir model;
  WriteModelWithHugeValues(model);
  Words flags = {"--model",     model.path(), "--listen",    "127.0.0.1:0",
                 "--kv-memory", "1MiB",       "--state-dir", "off"};
  ExpectClose(AnswerOf(Child(EmulatedPath("kvrelay-decode"), flags)), AnswerOf(SpawnWithFault("")));

  flags.insert(flags.end(), {"--kv-dtype", "f16"});
  const Outcome outcome = Child(EmulatedPath("kvrelay-decode"), flags).Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("not finite"));
}

}  // namespace
}  // namespace kvrelay::test
