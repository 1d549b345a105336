// Workers whose model is split between the CPU and the emulated GPU.
#include <set>

#include "tests/cuda/processes.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

int CountGpuLayers(const v1::GetModelInfoResponse& info) {
  const v1::Placement& last = *info.placement().rbegin();
  return last.device().starts_with("cuda") ? last.num_layers() : 0;
}

TEST(SplitWorkersTest, APairWithDifferentSplitsGivesTheCpusAnswerOverGrpc) {
  const Process prefill("prefill", 0, {"--gpu-layers", "1"});
  Process decode("decode", 1, Behind({&prefill}, {"--gpu-layers", "2"}));
  ExpectRemoteAndClose(decode.client.Generate(Question("n: 2")).value(), ExpectedAnswer());
  ExpectExactKv(prefill, decode);
  EXPECT_THAT(decode.Stop(), HasSubstr("transport: gRPC, as NCCL needs every layer on the GPU"));
}

TEST(SplitWorkersTest, AWindowMovesOnBothDevicesWithTheCpusLayersMappedFromDisk) {
  const TempDir folder;
  const Process split("decode", 0, {"--gpu-layers", "1", "--offload-dir", folder.path()});
  const v1::GenerateRequest request = Question("window { sink: 1 recent: 3 frame_tokens: 8 }");
  ExpectClose(split.client.Generate(request).value().choices(0),
              Process("decode", kOnCpu).client.Generate(request).value().choices(0));

  const v1::GetModelInfoResponse info = split.client.GetModelInfo().value();
  ASSERT_EQ(info.placement_size(), 2);
  EXPECT_TRUE(info.placement(0).offloaded());
  EXPECT_FALSE(info.placement(1).offloaded());
  EXPECT_EQ(info.placement(0).weight_bytes() + info.placement(1).weight_bytes(),
            info.weight_bytes());
  EXPECT_THAT(
      Child(ProgramPath("kvrelay"), {"info", "--target", split.client.target()}).Wait().out,
      ::testing::ContainsRegex("layers 0-1 on cpu-.*, mapped from disk\n +layers 2-2 on cuda"));
}

TEST(SplitWorkersTest, EachSplitHasANumericsIdOfItsOwn) {
  std::set<std::string> ids;
  for (const int count : {0, 1, 2, 3}) {
    const Process worker("decode", 0, {"--gpu-layers", Cat(count)});
    const v1::GetModelInfoResponse info = worker.client.GetModelInfo().value();
    EXPECT_EQ(CountGpuLayers(info), count);
    ids.insert(info.numerics_id());
  }
  EXPECT_EQ(ids.size(), 4);
  // The two ends are no splits at all.
  for (const int gpu : {kOnCpu, 0}) {
    EXPECT_TRUE(ids.contains(Process("decode", gpu).client.GetModelInfo()->numerics_id()));
  }
}

// The numbers of layers on the GPU as --gpu-memory rises, until it has them all.
std::vector<int> SplitsUnderRisingLimits(int first_mib, const Words& more) {
  std::vector<int> counts;
  for (int mib = first_mib; mib <= 60 && (counts.empty() || counts.back() < 3); ++mib) {
    Words flags = {"--gpu-memory", Cat(mib, "MiB"), "--kv-dtype", "f32", "--max-batch", "2"};
    flags.insert(flags.end(), more.begin(), more.end());
    const Child child = Spawn(EmulatedPath("kvrelay-decode"), flags);
    const auto info = Client::Connect(AwaitAddress(child))->GetModelInfo().value();
    EXPECT_EQ(info.max_context(), 2048) << mib;
    if (counts.empty() || counts.back() != CountGpuLayers(info)) {
      counts.push_back(CountGpuLayers(info));
    }
  }
  return counts;
}

TEST(SplitWorkersTest, EachGpuMemoryLimitGetsTheLayersThatLeaveRoomForAWholeContext) {
  // cuBLAS's workspace takes 32 MiB. A layer takes 0.3 MiB, and its KV 1 MiB for 2,048 tokens.
  EXPECT_THAT(SplitsUnderRisingLimits(40, {}), ElementsAre(0, 1, 2, 3));
}

TEST(SplitWorkersTest, ASplitLeavesRoomForADraftModelAndItsKv) {
  EXPECT_THAT(SplitsUnderRisingLimits(45, {"--draft-model", SourcePath("models/tiny")}),
              ElementsAre(0, 1, 2, 3));
}

TEST(SplitWorkersTest, FlagsThatContradictASplitAreRefused) {
  for (const auto& [flag, cause] : {std::pair{"--transport=nccl", "every layer on the GPU"},
                                    {"--device=cpu", "--gpu-layers needs a GPU"}}) {
    const Outcome outcome = Spawn(EmulatedPath("kvrelay-decode"), {"--gpu-layers=1", flag}).Wait();
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace kvrelay::test
