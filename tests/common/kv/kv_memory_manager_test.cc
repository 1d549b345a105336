#include "common/kv/kv_memory_manager.h"

#include <gmock/gmock.h>

#include <chrono>
#include <set>

#include "kernels/cpu/cpu_backend.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

// A store without bytes, which knows only which pages have memory.
class EmptyStore final : public KvStore {
 public:
  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return 64; }
  bool Commit(PageId page) override {
    committed.insert(page);
    return true;
  }
  void Discard(std::span<const PageId> pages) override {
    for (const PageId page : pages) committed.erase(page);
  }
  void CopyPage(PageId, PageId) override {}
  void Gather(const KvSlots&, DType, void*) const override {}
  void Scatter(const KvSlots&, DType, const void*) override {}

  std::set<PageId> committed;

 private:
  const KvGeometry geometry_{.num_layers = 1, .num_heads = 1, .head_dim = 2, .page_size = 4};
};

TEST(KvMemoryManagerTest, IdleSessionsGiveWayWhenTheirExtentsTakeMoreMemoryThanThePool) {
  // Each extent takes a granule of 2 MiB, and the pool has 8.
  KvGeometry geometry{4, 4, 128, 16, DType::kF16};
  geometry.layout = ContiguousLayout(128, 16, 256, 8, false).value();
  const auto store = CreateCpuBackend({}).backend->CreateKvStore(geometry, 128);
  KvManager kv(OptionsFor(*store));
  KvMemoryManager memory(kv, *store, std::chrono::hours(1));
  std::vector<KvHandle> sessions;
  for (int i = 0; i < 30; ++i) {
    PageTable table = kv.NewTable();
    ASSERT_EQ(table.Reserve(1), Grant::kOk);
    sessions.push_back(kv.Keep(std::move(table), {.num_derived = 0}));
    memory.Maintain(Clock::now());
    EXPECT_LE(store->committed_bytes(), 16 << 20);
  }
  EXPECT_GE(kv.counts().num_in_use, 7);
  EXPECT_TRUE(sessions.front()->Locate().is_swapped);
}

TEST(KvMemoryManagerTest, ALayoutWithTooManyIdsIsRefused) {
  EXPECT_OK(ContiguousLayout(1 << 20, 16, 1 << 17, 64, false));
  EXPECT_THAT(ContiguousLayout(1 << 20, 1, 1 << 18, 4096, false), FailsWith("--max-context"));
}

TEST(KvMemoryManagerTest, ACachedPageKeepsItsMemoryForTheIdleTimeAfterItsLastUse) {
  EmptyStore store;
  KvManager kv(OptionsFor(store));
  const TimePoint start = Clock::now();
  KvMemoryManager memory(kv, store, std::chrono::hours(4));
  const std::vector<Token> tokens = SomeTokens(3 * kv.page_size());
  {
    PageTable table = kv.NewTable();
    ASSERT_EQ(table.Reserve(std::ssize(tokens) + 1), Grant::kOk);
    table.Publish(tokens);
  }
  const size_t expected[] = {4, 3, 3, 3, 3, 1, 1, 1, 0};
  for (int hour = 0; hour < std::ssize(expected); ++hour) {
    memory.Maintain(start + hour * std::chrono::minutes(61));
    EXPECT_EQ(store.committed.size(), expected[hour]) << hour;
    if (hour == 3) kv.Match(std::span(tokens).first(kv.page_size()));
  }
}

}  // namespace
}  // namespace kvrelay::test
