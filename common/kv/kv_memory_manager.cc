#include "common/kv/kv_memory_manager.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "common/base/check.h"
#include "common/base/units.h"
#include "common/kv/run_kv_ops.h"

namespace kvrelay {
namespace {

constexpr int kPeriodsPerIdleTime = 4;

constexpr int64_t kMinSlackBytes = 32 << 20;

int64_t PoolBytes(const KvStore& store) { return store.num_pages() * store.geometry().PageBytes(); }

// Pages and attachments lie in different granules. In a full pool, any change in their mix
// therefore commits more memory, and without some slack each would cost a part of the prefix cache.
int64_t MaxCommittedBytes(const KvStore& store) {
  const KvGeometry& geometry = store.geometry();
  const bool has_attachments = geometry.StateBytes() > 0 || geometry.window.size > 0;
  return PoolBytes(store) + (has_attachments ? std::max(PoolBytes(store) / 16, kMinSlackBytes) : 0);
}

}  // namespace

KvManagerOptions OptionsFor(KvStore& store, uint64_t model_key, PoolKnobs knobs) {
  KvStore* const window_store = store.window_store();
  KVRELAY_CHECK((window_store != nullptr) == (store.geometry().window.size > 0));
  return {.num_pages = store.num_pages(),
          .page_size = store.geometry().page_size,
          .layout = store.geometry().layout,
          .model_key = model_key,
          .knobs = knobs,
          .commit = [&store](PageId page) { return store.Commit(page); },
          .shares = PoolShares::Of(store.geometry(), store.num_pages()),
          .window_size = store.geometry().window.size,
          .commit_attachment =
              [&store, window_store](PageId id) {
                return window_store ? window_store->Commit(id) : store.CommitState(id);
              }};
}

KvMemoryManager::KvMemoryManager(KvManager& kv, KvStore& store, Duration idle_time)
    : kv_(kv),
      store_(store),
      period_(idle_time / kPeriodsPerIdleTime),
      next_expiry_(Clock::now() + period_),
      max_bytes_(MaxCommittedBytes(store)) {}

void KvMemoryManager::LookAhead(int num_pages) {
  const std::span<const PageId> pages = kv_.allocator().NextForAnyone(num_pages);
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) store_.Prepare(*page);
  KvStore* const window_store = store_.window_store();
  if (window_store == nullptr) return;
  const std::span<const PageId> free = kv_.free_attachments();
  for (const PageId page : free.last(std::min<size_t>(num_pages, free.size())))
    window_store->Prepare(page);
}

void KvMemoryManager::LookAhead(const PageTable& table) {
  if (table.pages().empty()) return;
  const std::optional<PageId> next = kv_.allocator().NextAfter(table.pages().back());
  if (next) store_.Prepare(*next);
}

void KvMemoryManager::Maintain(TimePoint now) {
  // With more ids than pages, or with attachments beside them, the free ones could hold too much
  // memory.
  if (kv_.allocator().num_ids() > kv_.num_pages() || kv_.is_hybrid() || kv_.window_size() > 0)
    KeepWithinSize();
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
  max_bytes_ = std::max(MaxCommittedBytes(store_), store_.committed_bytes() + headroom);
}

void KvMemoryManager::ReleaseFree() {
  KVRELAY_CHECK(!kv_.has_ops());
  store_.Discard(kv_.CollectFreePages());
  if (KvStore* const window_store = store_.window_store()) {
    window_store->Discard(kv_.free_attachments());
  } else {
    store_.DiscardStates(kv_.free_attachments());
  }
  max_bytes_ = MaxCommittedBytes(store_);
}

void KvMemoryManager::ReleaseAll() {
  kv_.EvictCached(std::numeric_limits<int>::max());
  ReleaseFree();
}

}  // namespace kvrelay
