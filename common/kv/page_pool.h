#pragma once

#include <cstdint>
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

// Counts the references to each page. A page without any is free or, if it has been published,
// cached until its room is needed, least recently used first. Sequence is the only intended caller.
// Not thread-safe.
class PagePool {
 public:
  PagePool(int num_pages, int page_size, PoolKnobs knobs);

  // Free or cached.
  int num_available() const { return counts_.num_free + counts_.num_cached; }
  const PageCounts& counts() const { return counts_; }
  std::span<const PageId> free_pages() const { return free_; }
  const PrefixIndex& index() const { return index_; }
  int NumHolders(PageId page) const { return pages_[page].num_refs; }
  bool IsShared(PageId page) const { return pages_[page].num_refs > 1; }

  // A page with one reference. One must be available.
  PageId Allocate();
  void Retain(PageId page);
  void Release(PageId page);

  // Makes a held, complete page findable, unless an equal one that is held already is.
  PrefixId Publish(PrefixId parent, std::span<const Token> tokens, PageId page);

  // Takes a held page out of the index, if it is there, so that it can be written.
  void Withdraw(PageId page) {
    if (index_.Contains(page)) index_.Erase(page);
  }

  // Aborts unless the counts, the lists and the index agree.
  void CheckInvariants() const;

 private:
  struct Page {
    int num_refs = 0;
    // Neighbours in the ring of cached pages.
    PageId older = 0;
    PageId newer = 0;
  };

  // The entry past the real pages closes the ring: its `newer` is the oldest cached page.
  PageId ring() const { return static_cast<PageId>(pages_.size()) - 1; }
  void AddToCached(PageId page);
  void RemoveFromCached(PageId page);
  void AddToFree(PageId page);

  std::vector<Page> pages_;
  std::vector<PageId> free_;  // a stack, so that memory already touched is used again first
  PrefixIndex index_;
  PageCounts counts_;
};

}  // namespace kvrelay
