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

// A recurrent state counts as KvManagerOptions::pages_per_state pages.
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
  int pages_per_state = 0;  // 0 unless the model is a hybrid
  std::function<bool(StateId)> commit_state = [](StateId) { return true; };
};

// The part of a KvManager that counts the references to each page. A page without any is free or,
// if it has been published, cached. Cached pages are evicted when their room is needed, least
// recently used first. Not thread-safe.
//
// A hybrid's recurrent states share the pool's room with its pages. Here a state is a large page,
// whose id follows those of the real ones. It is published as the snapshot of a published page: the
// state after that page's last token.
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

  int pages_per_state() const { return pages_per_state_; }
  bool IsState(PageId page) const { return page >= first_state_; }
  // The number of pages that `page` counts as.
  int WeightOf(PageId page) const { return IsState(page) ? pages_per_state_ : 1; }
  // The id by which the KvStore knows a state, or kNoState for kNoPage.
  StateId StateIdOf(PageId state) const {
    return state == kNoPage ? kNoState : state - first_state_;
  }

  // A state with one reference and with memory, or kNoPage if either is lacking.
  PageId AllocateState();
  // The free states, any of which may still have memory.
  std::span<const StateId> free_states() const { return free_states_; }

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
  bool IsPublished(PageId page) const;
  // Makes a held page unfindable, if it is published, so that it can be written.
  void Withdraw(PageId page);

  // Makes the held `state` the snapshot of the page that ends `prefix`. Returns false, and does
  // nothing, if that page is gone or has one already.
  bool PublishSnapshot(Prefix prefix, PageId state);
  // kNoPage if it has none.
  PageId SnapshotOf(PageId page) const { return pages_[page].partner; }
  // Takes the snapshot of the page that ends `prefix`, if there is one, out of the cache.
  void DropSnapshot(Prefix prefix);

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
    PageId partner = kNoPage;  // A page's snapshot, or a snapshot's page.
  };

  // The LRU list is a ring, closed by this entry past the real pages.
  PageId sentinel() const { return static_cast<PageId>(pages_.size()) - 1; }
  PageId oldest_cached() const { return pages_[sentinel()].newer; }
  void AddToCached(PageId page);
  void RemoveFromCached(PageId page);
  void Free(PageId page);
  void EvictPage(PageId page);
  void DropSnapshotOf(PageId page);

  const std::function<bool(PageId)> commit_;
  const std::function<bool(StateId)> commit_state_;
  const std::unique_ptr<PageAllocator> allocator_;
  const int pages_per_state_;
  const PageId first_state_;
  std::vector<StateId> free_states_;  // A stack, so that touched memory is used again first.
  std::vector<Page> pages_;           // The pages, the states and the sentinel.
  PrefixIndex index_;
  PageCounts counts_;
  int period_ = 0;
};

}  // namespace kvrelay
