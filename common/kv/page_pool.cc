#include "common/kv/page_pool.h"

#include <algorithm>
#include <utility>

#include "common/base/check.h"

namespace kvrelay {

PagePool::PagePool(int num_pages, int page_size, PoolKnobs knobs, PoolBacking backing)
    : knobs_(knobs),
      backing_(std::move(backing)),
      pages_(layout().NumIds(num_pages) + 1),
      extent_pages_(layout().has_extents() ? layout().extent_pages : num_pages),
      extents_(std::max(1, layout().num_extents)),
      index_(ring(), page_size, knobs.hash_mask),
      counts_{.num_free = num_pages} {
  KVRELAY_CHECK(ring() >= num_pages);
  pages_[ring()] = {.older = ring(), .newer = ring()};
  if (layout().has_extents()) return;
  free_.reserve(num_pages);
  SortFree();
}

PageId PagePool::Allocate(PageId wanted) {
  KVRELAY_CHECK(num_available() > 0);
  if (counts_.num_free == 0) Evict(1);
  PageId page = wanted % ring();
  if (layout().has_extents()) {
    while (!IsFree(page)) page = (page + 1) % ring();
  } else {
    page = free_.back();
    free_.pop_back();
  }
  --counts_.num_free;
  ++counts_.num_in_use;
  ++ExtentOf(page).num_held;
  ++ExtentOf(page).num_occupied;
  Reach(page);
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
  ++ExtentOf(page).num_held;
}

void PagePool::Release(PageId page) {
  const int num_refs = --pages_[page].num_refs;
  KVRELAY_CHECK(num_refs >= 0);
  if (num_refs == 1) --counts_.num_shared;
  if (num_refs > 0) return;
  --counts_.num_in_use;
  --ExtentOf(page).num_held;
  ExtentOf(page).last_release = ++num_releases_;
  if (index_.Contains(page)) {
    AddToCached(page);
  } else {
    AddToFree(page);
  }
}

// The page after it may be prepared.
void PagePool::Reach(PageId page) {
  int& num_reached = ExtentOf(page).num_reached;
  num_reached = std::clamp(page % extent_pages_ + 2, num_reached, extent_pages_);
}

bool PagePool::Commit(PageId page) {
  Reach(page);
  return backing_.commit(page);
}

bool PagePool::CommitUpcoming(int count, PageId wanted) {
  if (!layout().has_extents()) {
    return std::ranges::all_of(Upcoming(count), [this](PageId page) { return Commit(page); });
  }
  for (int i = 0; count > 0 && i < ring(); ++i) {
    const PageId page = (wanted + i) % ring();
    if (!IsFree(page)) continue;
    if (!Commit(page)) return false;
    --count;
  }
  return true;
}

std::optional<PageId> PagePool::VacateExtent() {
  // An empty one that was used last may still have its memory. Of the others, the oldest goes.
  const auto cost = [](const Extent& extent) {
    return std::pair(extent.num_held > 0,
                     extent.num_occupied == 0 ? -extent.last_release : extent.last_release);
  };
  const auto best = std::ranges::min_element(extents_, {}, cost);
  if (best->num_held > 0) return std::nullopt;
  const PageId first = static_cast<PageId>(best - extents_.begin()) * extent_pages_;
  for (PageId page = first; best->num_occupied > 0; ++page) {
    if (index_.Contains(page)) EvictPage(page);
  }
  return first;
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
  pages_[page].period = period_;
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
  if (!layout().has_extents()) free_.push_back(page);
  --ExtentOf(page).num_occupied;
  ++counts_.num_free;
}

void PagePool::EvictPage(PageId page) {
  RemoveFromCached(page);
  index_.Erase(page);
  AddToFree(page);
  ++counts_.num_evictions;
}

void PagePool::Evict(int count) {
  for (; count > 0 && counts_.num_cached > 0; --count) EvictPage(pages_[ring()].newer);
}

void PagePool::Expire(int num_periods) {
  ++period_;
  while (counts_.num_cached > 0 && period_ - pages_[pages_[ring()].newer].period > num_periods) {
    Evict(1);
  }
}

std::span<const PageId> PagePool::Upcoming(int count) const {
  return std::span(free_).last(std::min<size_t>(count, free_.size()));
}

std::vector<PageId> PagePool::SortFree() {
  std::vector<PageId> ids;
  for (PageId first = 0; first < ring(); first += extent_pages_) {
    Extent& extent = ExtentOf(first);
    const int count = layout().has_extents() ? extent.num_reached : extent_pages_;
    for (PageId page = first; page < first + count; ++page) {
      if (IsFree(page)) ids.push_back(page);
    }
    if (extent.num_occupied == 0) extent.num_reached = 0;
  }
  if (layout().has_extents()) return ids;
  free_.assign(ids.begin(), ids.end());
  if (!knobs_.highest_pages_first) std::ranges::reverse(free_);
  return ids;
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
  int num_shared = 0, num_in_use = 0;
  std::vector<Extent> extents(extents_.size());
  for (PageId page = 0; page < ring(); ++page) {
    const bool is_held = pages_[page].num_refs > 0;
    const bool is_listed = layout().has_extents() ? !is_held && !IsFree(page) : !is_held;
    KVRELAY_CHECK(num_listings[page] == (is_listed ? 1 : 0));
    num_shared += IsShared(page);
    num_in_use += is_held;
    extents[page / extent_pages_].num_held += is_held;
    extents[page / extent_pages_].num_occupied += !IsFree(page);
  }
  for (size_t i = 0; i < extents.size(); ++i) {
    KVRELAY_CHECK(extents[i].num_held == extents_[i].num_held);
    KVRELAY_CHECK(extents[i].num_occupied == extents_[i].num_occupied);
  }
  KVRELAY_CHECK(layout().has_extents() || counts_.num_free == std::ssize(free_));
  KVRELAY_CHECK(counts_.num_cached == num_cached);
  KVRELAY_CHECK(counts_.num_in_use == num_in_use);
  KVRELAY_CHECK(counts_.num_shared == num_shared);
}

}  // namespace kvrelay
