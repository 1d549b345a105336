#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/kv/page_allocator.h"
#include "common/kv/pool_shares.h"
#include "common/kv/prefix_index.h"

namespace kvrelay {

// These count whole pages: see PoolShares.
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
  PoolShares shares;
  int window_size = 0;  // in tokens, if there are window pages
  // The same as `commit`, for a recurrent state or a window page.
  std::function<bool(PageId)> commit_attachment = [](PageId) { return true; };
};

// The part of a KvManager that counts the references to each page. A page without any is free or,
// if it has been published, cached. Cached pages are evicted when their room is needed, least
// recently used first. Not thread-safe.
//
// The pages share the pool with attachments, which are a hybrid's recurrent states, or the window
// pages of a model with a sliding window. Their ids follow those of the pages. An attachment is
// published by attaching it to a published page, and may be evicted before that page. An attached
// state is called a snapshot: it is the state after the page's last token.
class PagePool {
 public:
  explicit PagePool(const KvManagerOptions& options);

  // Those that are free or cached.
  int64_t num_available_shares() const { return num_shares_.free + num_shares_.cached; }
  PageCounts counts() const;
  const PoolShares& shares() const { return shares_; }
  const PrefixIndex& index() const { return index_; }
  PrefixIndex& index() { return index_; }
  const PageAllocator& allocator() const { return *allocator_; }
  PageAllocator& allocator() { return *allocator_; }
  int NumHolders(PageId page) const { return pages_[page].num_refs; }
  bool IsShared(PageId page) const { return pages_[page].num_refs > 1; }

  bool IsAttachment(PageId page) const { return page >= first_attachment_; }
  int SharesOf(PageId page) const {
    return IsAttachment(page) ? shares_.attachment() : shares_.page();
  }
  // The KvStore numbers attachments from 0. These two convert their ids, and keep kNoPage.
  PageId StoreIdOf(PageId attachment) const {
    return attachment == kNoPage ? kNoPage : attachment - first_attachment_;
  }
  PageId PoolIdOf(PageId store_id) const {
    return store_id == kNoPage ? kNoPage : store_id + first_attachment_;
  }

  // An attachment with one reference and with memory, or kNoPage if either is lacking.
  PageId AllocateAttachment();
  // Gives memory to the next `count` free attachments. Returns false if the device refuses it.
  bool CommitAttachments(int count);
  // The store's ids of the free attachments, any of which may still have memory.
  std::span<const PageId> free_attachments() const { return free_attachments_; }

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

  // Attaches the held `attachment` to the page that ends `prefix`. Returns false, and does nothing,
  // if that page is gone or has one already.
  bool Attach(Prefix prefix, PageId attachment);
  // kNoPage if it has none.
  PageId AttachmentOf(PageId page) const { return pages_[page].partner; }
  // Takes the attachment of the page that ends `prefix`, if there is one, out of the cache.
  void Detach(Prefix prefix);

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
    PageId partner = kNoPage;  // A page's attachment, or an attachment's page.
  };

  // PageCounts, in shares.
  struct ShareCounts {
    int64_t free = 0;
    int64_t cached = 0;
    int64_t in_use = 0;
    int64_t shared = 0;
    int64_t evicted = 0;
  };

  // The LRU list is a ring, closed by this entry past the real pages.
  PageId sentinel() const { return static_cast<PageId>(pages_.size()) - 1; }
  PageId oldest_cached() const { return pages_[sentinel()].newer; }
  void AddToCached(PageId page);
  void RemoveFromCached(PageId page);
  void Free(PageId page);
  void EvictPage(PageId page);
  void DetachFrom(PageId page);

  const std::function<bool(PageId)> commit_;
  const std::function<bool(PageId)> commit_attachment_;
  const PoolShares shares_;
  const std::unique_ptr<PageAllocator> allocator_;
  const PageId first_attachment_;
  std::vector<PageId> free_attachments_;  // A stack, so that touched memory is used again first.
  std::vector<Page> pages_;               // The pages, the attachments and the sentinel.
  PrefixIndex index_;
  ShareCounts num_shares_;
  int period_ = 0;
};

}  // namespace kvrelay
