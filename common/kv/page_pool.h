#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/kv/page_allocator.h"
#include "common/kv/prefix_index.h"

namespace kvrelay {

struct PageCounts {
  int num_free = 0;
  int num_cached = 0;  // held by nobody, and kept for a prefix hit
  int num_in_use = 0;
  int num_shared = 0;  // pages in use that have several holders
  int64_t num_evictions = 0;
};

// Settings that change no result, and with which tests make rare events common.
struct PoolKnobs {
  uint64_t hash_mask = ~uint64_t{0};  // the bits of a prefix's key that count
  bool highest_pages_first = false;
};

struct KvManagerOptions {
  int num_pages = 0;
  int page_size = 0;
  PoolLayout layout;       // paged by default
  uint64_t model_key = 0;  // see ModelKey()
  PoolKnobs knobs;
  // Gives a page its memory, or returns false if the device has none.
  std::function<bool(PageId)> commit = [](PageId) { return true; };
};

// The part of a KvManager that counts the references to each page. A page without any is free or,
// if it has been published, cached. Cached pages are evicted when their room is needed, least
// recently used first. Not thread-safe.
class PagePool {
 public:
  explicit PagePool(const KvManagerOptions& options);

  // Free or cached.
  int num_available() const { return counts_.num_free + counts_.num_cached; }
  const PageCounts& counts() const { return counts_; }
  const PrefixIndex& index() const { return index_; }
  PrefixIndex& index() { return index_; }
  const PageAllocator& allocator() const { return *allocator_; }
  PageAllocator& allocator() { return *allocator_; }
  int NumHolders(PageId page) const { return pages_[page].num_refs; }
  bool IsShared(PageId page) const { return pages_[page].num_refs > 1; }

  // A page with one reference, near `wanted` if the layout cares. One must be available.
  PageId Allocate(PageId wanted);
  void Retain(PageId page);
  void Release(PageId page);
  // A page needs memory before it is written. Returns false if the device refuses it.
  bool Commit(PageId page);
  // Empties the allocator's next Vacancy, and returns its first page.
  std::optional<PageId> ClearVacancy();

  // Makes a held, full page findable, unless an equal one that is held already is. Returns the
  // prefix that ends with it.
  Prefix Publish(Prefix parent, std::span<const Token> tokens, PageId page);
  // Takes a held page out of the index, if it is there, so that it can be written.
  void Withdraw(PageId page) {
    if (index_.Contains(page)) index_.Erase(page);
  }

  // As KvManager's EvictCached() and ExpireCached().
  void Evict(int count);
  void Expire(int num_periods);

  // Aborts unless the counts, the lists and the index agree.
  void CheckInvariants() const;

 private:
  struct Page {
    int num_refs = 0;
    // While the page is cached: its neighbours in the LRU list, and the period in which it came.
    PageId older = 0;
    PageId newer = 0;
    int period = 0;
  };

  // The LRU list is a ring, closed by this entry past the real pages.
  PageId sentinel() const { return static_cast<PageId>(pages_.size()) - 1; }
  PageId oldest_cached() const { return pages_[sentinel()].newer; }
  void AddToCached(PageId page);
  void RemoveFromCached(PageId page);
  void Free(PageId page);
  void EvictPage(PageId page);

  const std::function<bool(PageId)> commit_;
  const std::unique_ptr<PageAllocator> allocator_;
  std::vector<Page> pages_;  // [num_ids + 1]
  PrefixIndex index_;
  PageCounts counts_;
  int period_ = 0;
};

}  // namespace kvrelay
