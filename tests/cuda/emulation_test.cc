// The emulation can fail: each planted fault shows, and its repair passes.
#include <gmock/gmock.h>

#include <algorithm>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_math.h"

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
  DeviceMemory device_{kBytes};
  const PinnedMemory host_{kBytes};
};

TEST_F(EmulationTest, AMissingBarrierGivesWrongData) {
  for (const auto kernel : {ReadAnotherWarpsValue, ReadAnotherLanesValue}) {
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
  done.HoldUp(other);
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
  EXPECT_DEATH((Start(ShuffleInABranch, true), stream_.Wait()), "some lanes");
  EXPECT_DEATH((Start(WriteOneTooFar, true), device_ = {}), "past the end");
}

// Under emulation the compute stream has run nothing until it is made to.
TEST(FenceTest, A17_AGatherWaitsForTheLayersWriteAndAScatterForEarlierWork) {
  const std::unique_ptr<Backend> backend = CreateCudaBackend(0).backend;
  const auto store = backend->CreateKvStore({1, 1, 2, 1, DType::kF32}, 2);
  const auto attention = backend->CreateAttention({1, 1, 2, 1});
  const auto qkv = backend->Upload(std::vector<float>{0, 0, 1, 2, 3, 4});
  const int32_t zero[] = {0}, one[] = {1}, indptr[] = {0, 1};
  const PagedBatch batch{zero, indptr, indptr, zero, one};
  const auto write = [&] {
    attention->Plan(batch, *store);
    attention->RotateAndStore(0, {qkv->data(), 1, 6, 6});
  };
  const auto gather = [&](std::span<const PageId> page) {
    std::vector<float> kv(4);
    store->Gather({page, 0, 0, 1}, DType::kF32, kv.data());
    return kv;
  };
  const std::vector<float> computed = {1, 2, 3, 4}, received = {5, 6, 7, 8};
  write();
  EXPECT_EQ(gather(zero), computed);
  store->CopyPage(0, 1);
  EXPECT_EQ(gather(one), computed);
  write();
  store->Scatter({zero, 0, 0, 1}, DType::kF32, received.data());
  EXPECT_EQ(gather(zero), received);
}

}  // namespace
}  // namespace kvrelay::cuda
