#include <atomic>
#include <chrono>
#include <numeric>
#include <set>
#include <thread>

#include "kernels/page_memory.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

// Granules of 10 bytes, of which it has `capacity`.
struct CountedSpace final : AddressSpace {
  std::byte* data() const override { return nullptr; }
  int64_t granule_bytes() const override { return 10; }
  bool Map(int64_t granule) override {
    return mapped.size() < capacity && mapped.insert(granule).second;
  }
  void Warm(int64_t) override { num_warmed_elsewhere += std::this_thread::get_id() != owner; }
  void Unmap(int64_t granule) override { EXPECT_EQ(mapped.erase(granule), 1); }

  const std::thread::id owner = std::this_thread::get_id();
  size_t capacity = 100;
  std::set<int64_t> mapped;
  std::atomic<int> num_warmed_elsewhere = 0;
};

// Page p lies in the bytes from 4p, and from 40 + 4p.
struct PageMemoryTest : testing::Test {
  CountedSpace* const space = new CountedSpace;
  PageMemory memory{std::unique_ptr<AddressSpace>(space), {{0, 10, 2, 4}}, 10};
};

TEST_F(PageMemoryTest, AGranuleStaysForAsLongAsAnyPageInItDoes) {
  memory.Require(std::array{2, 3});
  EXPECT_EQ(space->mapped, (std::set<int64_t>{0, 1, 4, 5}));
  memory.Discard(std::array{2, 9});
  EXPECT_EQ(space->mapped, (std::set<int64_t>{1, 5}));
  EXPECT_EQ(memory.committed_bytes(), 20);
}

TEST_F(PageMemoryTest, ARefusedPageTakesNothing) {
  space->capacity = 3;
  ASSERT_TRUE(memory.Commit(0));
  EXPECT_FALSE(memory.Commit(2));
  EXPECT_THROW(memory.Require(std::array{2}), std::bad_alloc);
  EXPECT_EQ(space->mapped, (std::set<int64_t>{0, 4}));
  space->capacity = 4;
  EXPECT_TRUE(memory.Commit(2));
}

TEST_F(PageMemoryTest, APreparedPageGetsItsMemoryOnAnotherThreadEachTimeItHasLostIt) {
  for (const int num_warmed : {2, 4}) {
    memory.Prepare(9);
    for (int i = 0; i < 30'000 && space->num_warmed_elsewhere < num_warmed; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_EQ(space->num_warmed_elsewhere, num_warmed);
    EXPECT_EQ(memory.committed_bytes(), 20);
    memory.Discard(std::array{9});
    EXPECT_TRUE(space->mapped.empty());
  }
}

using PoolMemoryTest = BackendTest;

TEST_P(PoolMemoryTest, MemoryFollowsThePagesInUseInEveryLayout) {
  if (GetParam() == "reference") GTEST_SKIP() << "its store keeps no account of memory";
  constexpr int kPages = 1 << 18;  // 16 GiB
  constexpr int64_t kPageBytes = 64 << 10;
  for (const PoolLayout layout : {PoolLayout{}, {512, 1024, false}, {512, 1024, true}}) {
    const auto store = backend_->CreateKvStore({4, 2, 128, 16, DType::kF16, layout}, kPages);
    // On a GPU, a paged pool of this size has granules of 32 MiB in each layer.
    const int64_t slack_bytes = (is_gpu() && !layout.has_extents() ? 4 * 32 : 24) << 20;
    EXPECT_EQ(store->committed_bytes(), 0);
    std::vector<PageId> pages(1024);
    std::iota(pages.begin(), pages.end(), 2048);
    for (const PageId page : pages) ASSERT_TRUE(store->Commit(page));
    EXPECT_GE(store->committed_bytes(), 1024 * kPageBytes);
    EXPECT_LE(store->committed_bytes(), 1024 * kPageBytes + slack_bytes);

    const std::vector<float> sent = Rounded(Noise(2 * 16 * 2 * 128), DType::kF16);
    store->Scatter({pages, 3, 16 * 500, 16}, DType::kF32, sent.data());
    store->CopyPage(pages[500], 7);
    store->Discard(pages);
    EXPECT_LE(store->committed_bytes(), slack_bytes);
    const PageId copy[] = {7};
    std::vector<float> kept(sent.size());
    store->Gather({copy, 3, 0, 16}, DType::kF32, kept.data());
    EXPECT_TRUE(SameBits(kept, sent));
    store->Discard(copy);
    EXPECT_EQ(store->committed_bytes(), 0);
  }
}

KVRELAY_FOR_EACH_BACKEND(PoolMemoryTest);

}  // namespace
}  // namespace kvrelay
