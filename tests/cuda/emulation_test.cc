// The emulation can fail: each planted fault shows, and its repair passes.
#include <gmock/gmock.h>

#include <algorithm>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_math.h"
#include "tests/cuda/communicators.h"

namespace kvrelay::cuda {
namespace {

using ::testing::Each;
using ::testing::Not;

constexpr int kThreads = 128;
constexpr int kBytes = kThreads * sizeof(float);

struct Work {
  float* out;
  bool is_faulty;
};

__global__ void ReadAnotherWarpsValue(Work work) {
  SharedMemory<float>()[Thread()] = 7;
  if (!work.is_faulty) SyncBlock();
  work.out[Thread()] = SharedMemory<float>()[(Thread() + kWarpSize) % kThreads];
}

__global__ void ReadAnotherLanesValue(Work work) {
  SharedMemory<float>()[Thread()] = 7;
  if (!work.is_faulty) SyncWarp();
  work.out[Thread()] = SharedMemory<float>()[Thread() ^ 1];
}

__global__ void ReadWhatIsBeingCopied(Work work) {
  alignas(16) static constexpr float kSevens[] = {7, 7, 7, 7};
  if (Thread() % 4 == 0) CopyAsync(SharedMemory<float>() + Thread(), kSevens);
  CommitCopies();
  if (!work.is_faulty) AwaitCopies<0>();
  SyncBlock();
  work.out[Thread()] = SharedMemory<float>()[Thread()];
}

__global__ void ShuffleInABranch(Work /*work*/) {
  if (Lane() < 5) WarpSum(1);
}

__global__ void WriteOneTooFar(Work work) { work.out[Thread() + 1] = 0; }

class EmulationTest : public ::testing::Test {
 protected:
  void Start(void (*kernel)(Work), bool is_faulty) {
    Launch(kernel, {1, kThreads, kBytes}, stream_, {device_.data<float>(), is_faulty});
  }

  std::vector<float> Result(const Stream& stream) const {
    stream.Copy(host_.data(), device_.data(), kBytes, cudaMemcpyDeviceToHost);
    stream.Wait();
    return {host_.data<float>(), host_.data<float>() + kThreads};
  }

  const Stream stream_{0};
  Memory device_ = Memory::OnDevice(kBytes, stream_);
  const Memory host_ = Memory::Pinned(kBytes, stream_);
};

TEST_F(EmulationTest, AMissingBarrierGivesWrongData) {
  for (const auto kernel : {ReadAnotherWarpsValue, ReadAnotherLanesValue, ReadWhatIsBeingCopied}) {
    Start(kernel, /*is_faulty=*/true);
    EXPECT_THAT(Result(stream_), Not(Each(7)));
    Start(kernel, /*is_faulty=*/false);
    EXPECT_THAT(Result(stream_), Each(7));
  }
}

TEST_F(EmulationTest, AMissingStreamWaitGivesWrongData) {
  const Stream other(0);
  const Event done;
  Start(ReadAnotherWarpsValue, /*is_faulty=*/false);
  done.Record(stream_);
  EXPECT_THAT(Result(other), Not(Each(7)));
  done.MakeWait(other);
  EXPECT_THAT(Result(other), Each(7));
}

TEST_F(EmulationTest, PinnedMemoryIsReadWhenTheStreamGetsThere) {
  std::fill_n(host_.data<float>(), kThreads, 1);
  stream_.Copy(device_.data(), host_.data(), kBytes, cudaMemcpyHostToDevice);
  std::fill_n(host_.data<float>(), kThreads, 2);
  EXPECT_THAT(Result(stream_), Each(2));
}

TEST_F(EmulationTest, MisusesEndTheProcess) {
  EXPECT_EXIT(std::exit(*device_.data<volatile int>()), ::testing::KilledBySignal(SIGSEGV), "");
  float pageable = 0;
  EXPECT_DEATH(stream_.Copy(&pageable, device_.data(), 4, cudaMemcpyDeviceToHost), "pinned");
  EXPECT_DEATH(stream_.Copy(host_.data(), device_.data() + 4, kBytes, cudaMemcpyDeviceToHost),
               "device memory");
  EXPECT_DEATH(Stream(1).Copy(host_.data(), device_.data(), 4, cudaMemcpyDeviceToHost),
               "device memory");
  EXPECT_DEATH((Start(ShuffleInABranch, true), stream_.Wait()), "some lanes");
  const Stream early(0, {.starts_early = true});
  const Work work{device_.data<float>(), false};
  EXPECT_DEATH(
      (LaunchEarly(ReadAnotherWarpsValue, {1, kThreads, kBytes}, early, work), early.Wait()),
      "never waited");
  EXPECT_DEATH((Start(WriteOneTooFar, true), device_ = {}), "past the end");
}

TEST_F(EmulationTest, AnNcclSizeMismatchFails) {
  const auto first = CreateCudaBackend(0).backend, second = CreateCudaBackend(1).backend;
  const auto near = LoadLinksOrSkip(*first), far = LoadLinksOrSkip(*second);
  if (!near || !far) return;
  const auto store = second->CreateKvStore({1, 1, 8, 4}, 1);
  const auto sent = near->CreateStagingBuffer(), received = far->CreateStagingBuffer();
  const std::string invitation = near->Invite();
  const auto sender = near->Connect(invitation, true), receiver = far->Connect(invitation, false);
  const auto await = [&] {
    for (bool has_sent = false; has_sent = sender->IsIdle(), !receiver->IsIdle() || !has_sent;) {
    }
  };
  const auto move = [&] {
    sender->Post(*sent, 0);
    receiver->Post(*received, 0);
    await();
  };
  await();
  sent->PlanProbe(1, StagingBuffer::kCapacityBytes);
  sent->Gather();
  received->PlanProbe(1, StagingBuffer::kCapacityBytes);
  ASSERT_NE(received->Checksum(0), sent->Checksum(0));
  move();
  EXPECT_EQ(received->Checksum(0), sent->Checksum(0));

  const PageId page[] = {0};
  const KvSlots chunk[] = {{page, 0, 0, 4}};
  received->Plan(*store, chunk, DType::kF16, 1);
  EXPECT_THAT(move,
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("invalid usage")));
}

}  // namespace
}  // namespace kvrelay::cuda
