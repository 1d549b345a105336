#include "common/kv/page_pool.h"

#include "common/base/check.h"

namespace kvrelay {

PagePool::PagePool(int num_pages, int page_size, PoolKnobs knobs)
    : pages_(num_pages + 1), index_(num_pages, page_size, knobs.hash_mask) {
  pages_[ring()] = {.older = ring(), .newer = ring()};
  free_.reserve(num_pages);
  for (int i = 0; i < num_pages; ++i) AddToFree(knobs.highest_pages_first ? i : num_pages - 1 - i);
}

PageId PagePool::Allocate() {
  KVRELAY_CHECK(num_available() > 0);
  if (free_.empty()) {
    const PageId oldest = pages_[ring()].newer;
    RemoveFromCached(oldest);
    index_.Erase(oldest);
    AddToFree(oldest);
    ++counts_.num_evictions;
  }
  const PageId page = free_.back();
  free_.pop_back();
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
}

void PagePool::Release(PageId page) {
  const int num_refs = --pages_[page].num_refs;
  KVRELAY_CHECK(num_refs >= 0);
  if (num_refs == 1) --counts_.num_shared;
  if (num_refs > 0) return;
  --counts_.num_in_use;
  if (index_.Contains(page)) {
    AddToCached(page);
  } else {
    AddToFree(page);
  }
}

PrefixId PagePool::Publish(PrefixId parent, std::span<const Token> tokens, PageId page) {
  if (index_.Contains(page)) return index_.PrefixOf(page);  // a fork got there first
  const std::optional<PageId> twin = index_.Find(parent, tokens);
  if (!twin) {
    index_.Insert(parent, tokens, page);
  } else if (pages_[*twin].num_refs > 0) {
    return index_.PrefixOf(*twin);
  } else {
    // Left in place, the twin would be evicted before the pages that follow it, and strand them.
    RemoveFromCached(*twin);
    index_.Move(*twin, page);
    AddToFree(*twin);
  }
  return index_.PrefixOf(page);
}

void PagePool::AddToCached(PageId page) {
  const PageId newest = pages_[ring()].older;
  pages_[page].older = newest;
  pages_[page].newer = ring();
  pages_[newest].newer = page;
  pages_[ring()].older = page;
  ++counts_.num_cached;
}

void PagePool::RemoveFromCached(PageId page) {
  const Page& entry = pages_[page];
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  --counts_.num_cached;
}

void PagePool::AddToFree(PageId page) {
  free_.push_back(page);
  ++counts_.num_free;
}

void PagePool::CheckInvariants() const {
  std::vector<int> num_listings(ring());
  for (const PageId page : free_) {
    KVRELAY_CHECK(!index_.Contains(page));
    ++num_listings[page];
  }
  int num_cached = 0;
  for (PageId page = pages_[ring()].newer; page != ring(); page = pages_[page].newer) {
    KVRELAY_CHECK(index_.Contains(page));
    ++num_listings[page];
    ++num_cached;
  }
  int num_shared = 0;
  for (PageId page = 0; page < ring(); ++page) {
    KVRELAY_CHECK(num_listings[page] == (pages_[page].num_refs == 0 ? 1 : 0));
    num_shared += IsShared(page);
  }
  KVRELAY_CHECK(counts_.num_free == std::ssize(free_));
  KVRELAY_CHECK(counts_.num_cached == num_cached);
  KVRELAY_CHECK(counts_.num_in_use == ring() - num_available());
  KVRELAY_CHECK(counts_.num_shared == num_shared);
}

}  // namespace kvrelay
