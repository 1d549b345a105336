#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/kv/prefix_index.h"

namespace kvrelay {

struct PageCounts {
  int num_free = 0;
  int num_cached = 0;  // held by nobody, and kept for a prefix hit
  int num_in_use = 0;
  int num_shared = 0;  // those in use that have several holders
  int64_t num_evictions = 0;
};

// Settings that change no result, and with which tests make rare events common.
struct PoolKnobs {
  uint64_t hash_mask = ~uint64_t{0};  // the bits of a prefix's hash that count
  bool highest_pages_first = false;
};

// What lies behind a pool's ids.
struct PoolBacking {
  PoolLayout layout;
  // Gives a page memory, or returns false.
  std::function<bool(PageId)> commit = [](PageId) { return true; };
};

// Counts the references to each page. A page without any is free or, if it has been published,
// cached until its room is needed, least recently used first. PageTable is the only intended caller
// of the methods that name a page. Not thread-safe.
class PagePool {
 public:
  PagePool(int num_pages, int page_size, PoolKnobs knobs, PoolBacking backing);

  // Free or cached.
  int num_available() const { return counts_.num_free + counts_.num_cached; }
  const PageCounts& counts() const { return counts_; }
  const PoolLayout& layout() const { return backing_.layout; }
  const PrefixIndex& index() const { return index_; }
  int NumHolders(PageId page) const { return pages_[page].num_refs; }
  bool IsShared(PageId page) const { return pages_[page].num_refs > 1; }
  bool IsFree(PageId page) const { return pages_[page].num_refs == 0 && !index_.Contains(page); }

  // A page with one reference. One must be available. Among extents it is the first free one from
  // `wanted` on.
  PageId Allocate(PageId wanted);
  void Retain(PageId page);
  void Release(PageId page);

  // A page needs memory before it is written. Returns false if that is refused.
  bool Commit(PageId page);
  // The same for the free pages that `count` calls of Allocate(wanted) would give.
  bool CommitUpcoming(int count, PageId wanted);

  // The pages that are held or cached in the extent of `page`.
  int NumNeighbours(PageId page) const { return ExtentOf(page).num_occupied; }
  // The first page of an extent that is all free, if need be after evicting what it caches.
  std::optional<PageId> VacateExtent();

  // Makes a held, complete page findable, unless an equal one that is held already is.
  PrefixId Publish(PrefixId parent, std::span<const Token> tokens, PageId page);

  // Takes a held page out of the index, if it is there, so that it can be written.
  void Withdraw(PageId page) {
    if (index_.Contains(page)) index_.Erase(page);
  }

  // Frees the oldest `count` cached pages, or all that there are.
  void Evict(int count);
  // Ends a period, and frees the pages that have been cached for more than `num_periods`.
  void Expire(int num_periods);

  // Without extents, the pages that Allocate() will give next, the first of them last.
  std::span<const PageId> Upcoming(int count) const;
  // Lists the free ids that may have memory, for it to be given back. The lowest are then used
  // first, which keeps those in use together.
  std::vector<PageId> SortFree();

  // Aborts unless the counts, the lists and the index agree.
  void CheckInvariants() const;

 private:
  struct Page {
    int num_refs = 0;
    // While it is cached: its neighbours in the ring of cached pages, and when it came.
    PageId older = 0;
    PageId newer = 0;
    int period = 0;
  };

  struct Extent {
    int num_held = 0;
    int num_occupied = 0;  // held or cached
    int num_reached = 0;   // of its first pages; no later one has memory
    int64_t last_release = 0;
  };

  // The entry past the real pages closes the ring: its `newer` is the oldest cached page.
  PageId ring() const { return static_cast<PageId>(pages_.size()) - 1; }
  Extent& ExtentOf(PageId page) { return extents_[page / extent_pages_]; }
  const Extent& ExtentOf(PageId page) const { return extents_[page / extent_pages_]; }
  void Reach(PageId page);
  void AddToCached(PageId page);
  void RemoveFromCached(PageId page);
  void AddToFree(PageId page);
  void EvictPage(PageId page);

  const PoolKnobs knobs_;
  const PoolBacking backing_;
  std::vector<Page> pages_;  // [ids + 1]
  // Without extents, all pages count as one, and the free ones are on a stack, so that memory
  // already touched is used again first.
  const int extent_pages_;
  std::vector<Extent> extents_;
  std::vector<PageId> free_;
  PrefixIndex index_;
  PageCounts counts_;
  int period_ = 0;
  int64_t num_releases_ = 0;
};

}  // namespace kvrelay
