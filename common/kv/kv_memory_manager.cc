#include "common/kv/kv_memory_manager.h"

#include <algorithm>
#include <optional>

#include "common/base/check.h"
#include "common/base/units.h"
#include "common/kv/run_kv_ops.h"

namespace kvrelay {
namespace {

constexpr int kPeriodsPerIdleTime = 4;

int64_t PoolBytes(const KvStore& store) { return store.num_pages() * store.geometry().PageBytes(); }

}  // namespace

KvManagerOptions OptionsFor(KvStore& store, uint64_t model_key, PoolKnobs knobs) {
  return {.num_pages = store.num_pages(),
          .page_size = store.geometry().page_size,
          .layout = store.geometry().layout,
          .model_key = model_key,
          .knobs = knobs,
          .commit = [&store](PageId page) { return store.Commit(page); },
          .pages_per_state = store.geometry().PagesPerState(),
          .commit_state = [&store](StateId state) { return store.CommitState(state); }};
}

KvMemoryManager::KvMemoryManager(KvManager& kv, KvStore& store, Duration idle_time)
    : kv_(kv),
      store_(store),
      period_(idle_time / kPeriodsPerIdleTime),
      next_expiry_(Clock::now() + period_),
      max_bytes_(PoolBytes(store)) {}

void KvMemoryManager::LookAhead(int num_pages) {
  const std::span<const PageId> pages = kv_.allocator().NextForAnyone(num_pages);
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) store_.Prepare(*page);
}

void KvMemoryManager::LookAhead(const PageTable& table) {
  if (table.pages().empty()) return;
  const std::optional<PageId> next = kv_.allocator().NextAfter(table.pages().back());
  if (next) store_.Prepare(*next);
}

void KvMemoryManager::Maintain(TimePoint now) {
  // With more ids than pages, or with states beside them, the free ones could hold too much memory.
  if (kv_.allocator().num_ids() > kv_.num_pages() || kv_.is_hybrid()) KeepWithinSize();
  if (now < next_expiry_) return;
  next_expiry_ = now + period_;
  kv_.ExpireCached(kPeriodsPerIdleTime);
  ReleaseFree();
}

void KvMemoryManager::KeepWithinSize() {
  if (store_.committed_bytes() <= max_bytes_) return;
  const int64_t pool_bytes = PoolBytes(store_), headroom = pool_bytes / 16;
  ReleaseFree();
  std::vector<KvOp> swap_outs;
  while (store_.committed_bytes() > pool_bytes - headroom) {
    if (kv_.counts().num_cached == 0 && !kv_.EvictSession()) break;
    kv_.TakeOps(swap_outs);
    RunCopies(swap_outs, store_);
    kv_.EvictCached(static_cast<int>(CeilDiv(kv_.num_pages(), 32)));
    ReleaseFree();
  }
  // Memory is committed in granules, so running requests alone may take more than the pool's size.
  max_bytes_ = std::max(pool_bytes, store_.committed_bytes() + headroom);
}

void KvMemoryManager::ReleaseFree() {
  KVRELAY_CHECK(!kv_.has_ops());
  store_.Discard(kv_.CollectFreePages());
  store_.DiscardStates(kv_.free_states());
  max_bytes_ = PoolBytes(store_);
}

void KvMemoryManager::ReleaseAll() {
  kv_.EvictCached(kv_.counts().num_cached);
  ReleaseFree();
}

}  // namespace kvrelay
