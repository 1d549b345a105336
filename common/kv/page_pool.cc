#include "common/kv/page_pool.h"

#include "common/base/check.h"

namespace kvrelay {

PagePool::PagePool(const KvManagerOptions& options)
    : commit_(options.commit),
      allocator_(options.layout.has_extents()
                     ? CreateContiguousAllocator(options.layout)
                     : CreatePagedAllocator(options.num_pages, options.knobs.highest_pages_first)),
      pages_(allocator_->num_ids() + 1),
      index_(allocator_->num_ids(), options.page_size, options.model_key, options.knobs.hash_mask),
      counts_{.num_free = options.num_pages} {
  KVRELAY_CHECK(allocator_->num_ids() >= options.num_pages);
  pages_[sentinel()] = {.older = sentinel(), .newer = sentinel()};
}

PageId PagePool::Allocate(PageId wanted) {
  KVRELAY_CHECK(num_available() > 0);
  if (counts_.num_free == 0) Evict(1);
  const PageId page = allocator_->Allocate(wanted);
  --counts_.num_free;
  ++counts_.num_in_use;
  pages_[page].num_refs = 1;
  return page;
}

void PagePool::Retain(PageId page) {
  const int num_refs = ++pages_[page].num_refs;
  if (num_refs == 2) ++counts_.num_shared;
  if (num_refs > 1) return;
  KVRELAY_CHECK(index_.Contains(page));
  RemoveFromCached(page);
  ++counts_.num_in_use;
  allocator_->OnHeld(page);
}

void PagePool::Release(PageId page) {
  const int num_refs = --pages_[page].num_refs;
  KVRELAY_CHECK(num_refs >= 0);
  if (num_refs == 1) --counts_.num_shared;
  if (num_refs > 0) return;
  --counts_.num_in_use;
  allocator_->OnReleased(page);
  if (index_.Contains(page)) {
    AddToCached(page);
  } else {
    Free(page);
  }
}

bool PagePool::Commit(PageId page) {
  allocator_->OnCommitted(page);
  return commit_(page);
}

std::optional<PageId> PagePool::ClearVacancy() {
  std::optional<PageAllocator::Vacancy> vacancy = allocator_->FindVacancy();
  if (!vacancy) return std::nullopt;
  for (PageId page = vacancy->first; vacancy->num_cached > 0; ++page) {
    if (!index_.Contains(page)) continue;
    EvictPage(page);
    --vacancy->num_cached;
  }
  return vacancy->first;
}

Prefix PagePool::Publish(Prefix parent, std::span<const Token> tokens, PageId page) {
  if (index_.Contains(page)) return index_.PrefixOf(page);  // a fork has published it
  const std::optional<PageId> twin = index_.Find(parent, tokens);
  if (!twin) {
    index_.Insert(parent, tokens, page);
  } else if (pages_[*twin].num_refs > 0) {
    return index_.PrefixOf(*twin);
  } else {
    // If the cached twin stayed, it would be evicted before the pages that follow it, and nothing
    // could find those any more.
    RemoveFromCached(*twin);
    index_.Move(*twin, page);
    Free(*twin);
  }
  return index_.PrefixOf(page);
}

void PagePool::AddToCached(PageId page) {
  const PageId newest = pages_[sentinel()].older;
  pages_[page] = {.older = newest, .newer = sentinel(), .period = period_};
  pages_[newest].newer = page;
  pages_[sentinel()].older = page;
  ++counts_.num_cached;
}

void PagePool::RemoveFromCached(PageId page) {
  const Page& entry = pages_[page];
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  --counts_.num_cached;
}

void PagePool::Free(PageId page) {
  allocator_->Free(page);
  ++counts_.num_free;
}

void PagePool::EvictPage(PageId page) {
  RemoveFromCached(page);
  index_.Erase(page);
  Free(page);
  ++counts_.num_evictions;
}

void PagePool::Evict(int count) {
  for (; count > 0 && counts_.num_cached > 0; --count) EvictPage(oldest_cached());
}

void PagePool::Expire(int num_periods) {
  ++period_;
  while (counts_.num_cached > 0 && period_ - pages_[oldest_cached()].period > num_periods) Evict(1);
}

void PagePool::CheckInvariants() const {
  std::vector<int> num_listings(sentinel());
  int num_cached = 0;
  for (PageId page = oldest_cached(); page != sentinel(); page = pages_[page].newer) {
    ++num_listings[page];
    ++num_cached;
  }
  int num_shared = 0, num_in_use = 0;
  for (PageId page = 0; page < sentinel(); ++page) {
    const bool is_held = NumHolders(page) > 0;
    const bool is_cached = !is_held && index_.Contains(page);
    KVRELAY_CHECK(num_listings[page] == (is_cached ? 1 : 0));
    KVRELAY_CHECK(allocator_->IsFree(page) == (!is_held && !is_cached));
    num_shared += IsShared(page);
    num_in_use += is_held;
  }
  KVRELAY_CHECK(counts_.num_cached == num_cached);
  KVRELAY_CHECK(counts_.num_in_use == num_in_use);
  KVRELAY_CHECK(counts_.num_shared == num_shared);
  allocator_->CheckInvariants([this](PageId page) { return NumHolders(page) > 0; });
}

}  // namespace kvrelay
