// Programs on the emulated GPU, held to a worker on the CPU.
#include <csignal>

#include "common/base/json.h"
#include "tests/cuda/processes.h"
#include "tests/support/files.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

TEST(GpuWorkersTest, EitherWorkerOnTheGpuGivesTheCpusAnswerOverGrpc) {
  const v1::Choice expected = ExpectedAnswer();
  for (const auto [prefill_gpu, decode_gpu] : {std::array{0, 1}, {0, kOnCpu}, {kOnCpu, 0}}) {
    const Process prefill("prefill", prefill_gpu);
    const Process decode("decode", decode_gpu, Behind({&prefill}, {"--transport", "grpc"}));
    ExpectRemoteAndClose(decode.client.Generate(Question("n: 2")).value(), expected);
    EXPECT_EQ(prefill.Counter("nccl_bytes"), 0);
  }
}

TEST(GpuWorkersTest, TheKvThatArrivesOverGrpcIsTheKvThatWasComputed) {
  const Process prefill("prefill", 0);
  ExpectExactKv(prefill, Process("decode", 1,
                                 Behind({&prefill}, {"--page-size", "5", "--transport", "grpc"})));
}

TEST(GpuWorkersTest, QuantisedWeightsAndWindowsGiveTheCpusAnswer) {
  const Words flags = {"--weights", "int8", "--kv-dtype", "int8", "--weight-cache", "off"};
  const v1::GenerateRequest request = Question("window { sink: 1 recent: 3 frame_tokens: 8 }");
  ExpectClose(Process("decode", 0, flags).client.Generate(request).value().choices(0),
              Process("decode", kOnCpu, flags).client.Generate(request).value().choices(0));
}

TEST(GpuWorkersTest, EveryLayoutGivesTheCpusAnswerBesideADraftModelAndOnASplitModel) {
  v1::GenerateRequest request = Question("n: 2");
  request.mutable_stopping()->set_max_tokens(12);
  const v1::Choice expected =
      Process("decode", kOnCpu, {"--draft-tokens", "0"}).client.Generate(request)->choices(0);
  for (const Words& flags :
       {Words{"--kv-layout", "contiguous"}, Words{"--kv-layout", "contiguous-by-layer"},
        Words{"--kv-layout", "contiguous", "--gpu-layers", "1"}}) {
    const Process prefill("prefill", 0, flags);
    Words more = flags;
    more.insert(more.end(), {"--draft-model", SourcePath("models/tiny"), "--max-batch", "2"});
    const Process decode("decode", 1, Behind({&prefill}, more));
    ExpectRemoteAndClose(decode.client.Generate(request).value(), expected);
  }
}

TEST(GpuWorkersTest, ThePoolTakesWhatTheGpuMemoryLimitLeaves) {
  const std::filesystem::path program = EmulatedPath("kvrelay-decode");
  // The emulated device has 12 GiB. cuBLAS's workspace takes 32 MiB, and the model a few.
  for (const char* limit : {"96MiB", "0.78125%"}) {
    const Child child = Spawn(program, {"--gpu-memory", limit});
    const v1::GetCacheStatsResponse stats =
        Client::Connect(AwaitAddress(child))->GetCacheStats().value();
    EXPECT_THAT(stats.total_pages() * stats.page_bytes(),
                ::testing::AllOf(::testing::Gt(40 << 20), ::testing::Lt(50 << 20)));
  }
  EXPECT_THAT(Spawn(program, {"--gpu-memory", "100MiB", "--kv-memory", "100MiB"}).Wait().err,
              HasSubstr("--gpu-memory"));
  EXPECT_THAT(Spawn(program, {"--gpu-memory", "101%"}).Wait().err, HasSubstr("up to 100%"));
  EXPECT_THAT(Spawn(program, {"--device", "cuda:9"}).Wait().err, HasSubstr("no GPU 9"));
}

const Words kNoGpu = {"CUDA_VISIBLE_DEVICES="};

TEST(GpuWorkersTest, WithoutAGpuTheRealProgramSaysSoAndUsesTheCpuUnlessToldNotTo) {
  const std::filesystem::path program = ProgramPath("kvrelay-decode");
  Child automatic = Spawn(program, {}, kNoGpu);
  EXPECT_THAT(Client::Connect(AwaitAddress(automatic))->GetModelInfo()->numerics_id(),
              HasSubstr("/cpu-"));
  kill(automatic.pid(), SIGTERM);
  EXPECT_THAT(automatic.Wait().err, HasSubstr("no GPU was found"));
  for (const auto& [flag, cause] :
       {std::pair{"--device=cuda", "no GPU was found"}, {"--transport=nccl", "NCCL needs a GPU"}}) {
    const Outcome refused = Spawn(program, {flag}, kNoGpu).Wait();
    EXPECT_EQ(refused.exit_code, 1);
    EXPECT_THAT(refused.err, HasSubstr(cause));
  }
}

TEST(GpuWorkersTest, NoShippedProgramHoldsTheEmulation) {
  EXPECT_THAT(Slurp(EmulatedPath("kvrelay-decode")), HasSubstr("emulated GPU"));
  for (const char* name : {"kvrelay", "kvrelay-decode", "kvrelay-prefill", "kvrelay-gpu-check"}) {
    EXPECT_EQ(Slurp(ProgramPath(name)).find("emulated GPU"), std::string::npos) << name;
  }
}

TEST(GpuWorkersTest, TheDoctorSaysWhatIsUsableAndWhyNot) {
  const Json report =
      Json::parse(Child(ProgramPath("kvrelay"), {"doctor", "--json"}, "", kNoGpu).Wait().out);
  EXPECT_EQ(report["devices"]["cpu"]["usable"], true);
  EXPECT_THAT(report["devices"]["cuda:0"]["detail"].get<std::string>(),
              HasSubstr("no GPU was found"));
  EXPECT_EQ(report["versions"]["cuda"]["usable"], true);
  EXPECT_EQ(report["transports"]["grpc"]["usable"], true);
  EXPECT_EQ(report["transports"]["nccl"]["usable"], false);
}

TEST(GpuCheckTest, RunsTheSuiteAndThenPrintsEveryRate) {
  const Outcome outcome =
      Child(EmulatedPath("kvrelay-gpu-check"), {"--tiny", "--gtest_filter=*EmbedCanAdd*"}).Wait();
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  for (const char* text :
       {"PASSED  ] 1 test", "ceilings:", "bf16 prefill", "int4 decode", "pinned memory",
        KVRELAY_HAS_NCCL ? "GPU 1's, over NCCL" : "NCCL was not measured"}) {
    EXPECT_THAT(outcome.out, HasSubstr(text));
  }
}

TEST(GpuCheckTest, IsSmallAndNeedsOnlyTheCLibrary) {
  const std::filesystem::path program = ProgramPath("kvrelay-gpu-check");
  EXPECT_LT(std::filesystem::file_size(program), 50'000'000);
  std::istringstream libraries(Child(program, {}, "", {"LD_TRACE_LOADED_OBJECTS=1"}).Wait().out);
  EXPECT_THAT(libraries.str(), HasSubstr("libc.so"));
  for (std::string line; std::getline(libraries, line);) {
    EXPECT_THAT(line, ::testing::ContainsRegex("linux-vdso|ld-linux|lib(c|m|dl|rt|pthread)\\.so"));
  }
  const Outcome outcome = Child(program, {}, "", kNoGpu).Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.out, HasSubstr("no GPU was found"));
}

}  // namespace
}  // namespace kvrelay::test
