// The order of work between streams. An emulated stream runs nothing until something waits for it,
// which is the longest delay that a real kernel could have, so a missing wait always shows.
#include <gmock/gmock.h>

#include <cmath>

#include "bench/random_model.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/kv_rewrite.h"
#include "tests/cuda/communicators.h"

namespace kvrelay {
namespace {

using Floats = std::vector<float>;

constexpr int32_t kZero[] = {0}, kOne[] = {1}, kIndptr[] = {0, 1};
const Floats kComputed = {1, 2, 3, 4}, kReceived = {5, 6, 7, 8};

// Two pages of one slot each.
class FenceTest : public testing::Test {
 protected:
  void Compute(std::span<const PageId> page) {
    attention_->Plan({kZero, kIndptr, kIndptr, page, kOne}, *store_);
    attention_->RotateAndStore(0, qkv_->View(1, 6));
    attention_->AwaitStored(0);
  }

  void Receive(std::span<const PageId> page) {
    store_->Scatter({page, 0, 0, 1}, DType::kF32, kReceived.data());
  }

  Floats Gathered(std::span<const PageId> page) const {
    Floats kv(4);
    store_->Gather({page, 0, 0, 1}, DType::kF32, kv.data());
    return kv;
  }

  const std::unique_ptr<Backend> backend_ = CreateCudaBackend(0).backend;
  const std::unique_ptr<KvStore> store_ = backend_->CreateKvStore({1, 1, 2, 1, DType::kF32}, 2);
  const AttentionSpec spec_{1, 1, 2, 1};
  const std::unique_ptr<Attention> attention_ = backend_->CreateAttention(spec_);
  const std::unique_ptr<Buffer> qkv_ = backend_->Upload(Floats{0, 0, 1, 2, 3, 4});
};

TEST_F(FenceTest, ALayerIsAnnouncedWhenItIsWrittenAndBeforeTheNextIs) {
  const auto model = CreateRandomModel(TinyShape(), WeightFormat::kAsStored, *backend_);
  const auto store = backend_->CreateKvStore(model->info().Geometry(2, DType::kF32), 1);
  const auto is_written = [&](int layer) {
    Floats kv(store->geometry().SlotBytes(DType::kF32) / sizeof(float));
    store->Gather({kZero, layer, 1, 1}, DType::kF32, kv.data());
    return !std::isnan(kv.front());
  };
  Batch batch(2);
  batch.Add(kIndptr, 0, kZero, /*wants_logits=*/true);
  std::vector<bool> seen;
  model->Forward(batch, *store, [&](int) {
    seen.insert(seen.end(), {is_written(0), is_written(1)});
  });
  EXPECT_THAT(seen, testing::ElementsAre(true, false, true, true));
}

TEST_F(FenceTest, AStagingBufferWaitsForEarlierScatters) {
  const std::unique_ptr<CommunicatorFactory> links = LoadLinksOrSkip(*backend_);
  if (!links) return;
  const std::unique_ptr<StagingBuffer> staging = links->CreateStagingBuffer();
  const KvSlots from[] = {{kZero, 0, 0, 1}}, to[] = {{kOne, 0, 0, 1}};
  Compute(kZero);
  staging->Plan(*store_, from, DType::kF32, 1);
  staging->Gather();
  Receive(kOne);  // A scatter for the page's previous owner.
  staging->Plan(*store_, to, DType::kF32, 1);
  staging->Scatter();
  EXPECT_EQ(Gathered(kOne), kComputed);
}

TEST_F(FenceTest, APassWaitsForWhatWasReceived) {
  const auto out = backend_->Allocate(2);
  Receive(kZero);
  attention_->Plan({kZero, kIndptr, kIndptr, kZero, kOne}, *store_);
  attention_->Attend(0, 0, qkv_->View(1, 2), out->View(1, 2));
  EXPECT_THAT(backend_->Download(out->View(1, 2)), testing::ElementsAre(7, 8));
}

TEST_F(FenceTest, ARecurrenceWaitsForAReceivedStateAndAGatherForItsResult) {
  // The state is the latest input of each of three channels, and a matrix of one element.
  constexpr RecurrentShape kShape = {1, 1, 1, 1, 3};
  const auto states = backend_->CreateStateStore(kShape, 1, 2);
  const auto recurrence = backend_->CreateRecurrence(kShape);
  const auto out = backend_->Allocate(1);
  const Rows any = qkv_->View(1, 1);
  const int32_t run_indptr[] = {0, 2};
  const StateRun runs[] = {{0, 0, 0, 1}, {0, 1, 0, 0}};
  states->Scatter({kZero, 0, 0, 1}, DType::kF32, kReceived.data());
  recurrence->Plan({run_indptr, runs}, *states);
  recurrence->Run(0, {qkv_->View(3, 2), any, any}, qkv_->View(1, 3), qkv_->View(1, 2),
                  out->View(1, 1));
  recurrence->AwaitStored(0);
  Floats copy(4);
  states->Gather({kOne, 0, 0, 1}, DType::kF32, copy.data());
  EXPECT_EQ(copy, kReceived);
}

TEST_F(FenceTest, ACopyAndAnEditComeBetweenTheTransfersAroundThem) {
  const SlotMove move{0, 0, 1, false};
  const auto copy = [&] { store_->CopyPage(0, 1); };
  const auto edit = [&] {
    store_->Rewrite(
        {.old_pages = kZero, .new_pages = kOne, .moves = {&move, 1}, .attention = spec_});
  };
  for (const auto& change : std::vector<std::function<void()>>{copy, edit}) {
    for (const auto& page : {kZero, kOne})
      store_->Scatter({{page, 1}, 0, 0, 1}, DType::kF32, kComputed.data());
    Receive(kZero);
    change();
    backend_->Finish();
    EXPECT_EQ(Gathered(kOne), kReceived);
    change();
    store_->Scatter({kZero, 0, 0, 1}, DType::kF32, kComputed.data());
    EXPECT_EQ(Gathered(kOne), kReceived);
  }
}

}  // namespace
}  // namespace kvrelay
