#include "common/kv/kv_memory_manager.h"

#include <algorithm>
#include <bit>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

constexpr int kPeriodsPerIdleTime = 4;

// For each place in the batch: a running sequence, one that is importing, and two at rest.
constexpr int kExtentsPerSeat = 4;

// Each costs about 50 bytes of records, whether or not it is used.
constexpr int64_t kMaxIds = 1 << 23;

int64_t PoolBytes(const KvStore& store) { return store.num_pages() * store.geometry().PageBytes(); }

}  // namespace

KvMemoryManager::KvMemoryManager(KvStore& store, Duration idle_time, PoolKnobs knobs)
    : store_(store),
      period_(idle_time / kPeriodsPerIdleTime),
      cache_(store.num_pages(), store.geometry().page_size, knobs,
             {store.geometry().layout, [&store](PageId page) { return store.Commit(page); }}),
      next_expiry_(Clock::now() + period_),
      max_bytes_(PoolBytes(store)) {}

void KvMemoryManager::LookAhead(int num_pages) {
  const std::span<const PageId> pages = cache_.pool().Upcoming(num_pages);
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) store_.Prepare(*page);
}

void KvMemoryManager::LookAhead(const PageTable& sequence) {
  const PoolLayout& layout = store_.geometry().layout;
  if (!layout.has_extents() || sequence.pages().empty()) return;
  const PageId next = sequence.pages().back() + 1;
  if (next % layout.extent_pages != 0) store_.Prepare(next);
}

void KvMemoryManager::Tend(TimePoint now, absl::FunctionRef<bool()> give_up_some) {
  if (store_.geometry().layout.has_extents()) KeepWithinSize(give_up_some);
  if (now < next_expiry_) return;
  next_expiry_ = now + period_;
  cache_.pool().Expire(kPeriodsPerIdleTime);
  ReleaseFree();
}

// Extents have far more ids than the pool has pages, so freed ones could hold any amount of memory.
void KvMemoryManager::KeepWithinSize(absl::FunctionRef<bool()> give_up_some) {
  if (store_.committed_bytes() <= max_bytes_) return;
  const int64_t pool_bytes = PoolBytes(store_), headroom = pool_bytes / 16;
  ReleaseFree();
  while (store_.committed_bytes() > pool_bytes - headroom) {
    if (cache_.counts().num_cached == 0 && !give_up_some()) break;
    cache_.pool().Evict(static_cast<int>(CeilDiv(store_.num_pages(), 32)));
    ReleaseFree();
  }
  // The pages of requests, rounded up to granules, may take more than the pool's size.
  max_bytes_ = std::max(pool_bytes, store_.committed_bytes() + headroom);
}

void KvMemoryManager::ReleaseFree() {
  store_.Discard(cache_.pool().SortFree());
  max_bytes_ = PoolBytes(store_);
}

void KvMemoryManager::ReleaseAll() {
  cache_.pool().Evict(cache_.counts().num_cached);
  ReleaseFree();
}

absl::StatusOr<PoolLayout> ContiguousLayout(int num_pages, int page_size, int max_context,
                                            int max_batch, bool is_by_layer) {
  const auto longest = std::min<uint32_t>(num_pages, CeilDiv(max_context, page_size));
  const auto extent_pages = static_cast<int>(std::bit_ceil(longest));
  // An import may fill the pool, and a prefix hit needs one extent more than it lies in.
  const auto num_spare =
      static_cast<int>(CeilDiv(num_pages, extent_pages)) + kMaxMatchedExtents + 1;
  const int num_extents = kExtentsPerSeat * max_batch + num_spare;
  const int64_t num_ids = int64_t{num_extents} * extent_pages;
  if (num_ids <= kMaxIds) return PoolLayout{num_extents, extent_pages, is_by_layer};
  return InvalidArgument("--kv-layout: ", num_extents, " slots of ", extent_pages,
                         " pages are more than the ", kMaxIds,
                         " pages that can have addresses; lower --max-context or --max-batch, or "
                         "raise --page-size");
}

}  // namespace kvrelay
