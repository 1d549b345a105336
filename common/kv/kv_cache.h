// Who owns which KV page. Integers only: the bytes live in a KvStore.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/base/tenant.h"
#include "common/base/token.h"
#include "common/kv/page_pool.h"

namespace kvrelay {

class KvCache;

struct PageCopy {
  PageId from;
  PageId to;
};

// The answer to a sequence that asks for room.
enum class [[nodiscard]] Grant{
    kOk,
    kNoPages,   // the pool is short of pages or extents
    kNoMemory,  // it has them, but one was refused memory
};

// The pages of one token sequence. Move-only; the pages return to the pool with it.
// Not thread-safe: it belongs to the engine thread.
class PageTable {
 public:
  PageTable(PageTable&& other) noexcept;
  PageTable& operator=(PageTable&& other) noexcept;
  ~PageTable();

  // The slots that have been matched or reserved.
  int num_tokens() const { return num_tokens_; }
  std::span<const PageId> pages() const { return pages_; }

  // Shares every page with the result, so every slot must have been written. Copies no KV.
  PageTable Fork() const { return Fork(num_tokens_); }
  // The same for the first `num_tokens` slots.
  PageTable Fork(int num_tokens) const;
  // A sequence of `num_tokens` that shares the pages at these places of this one's table.
  PageTable Select(std::span<const int> places, int num_tokens) const;

  // The pages that another holds too.
  std::vector<PageId> SharedPages() const;

  // The pages that Reserve(num_tokens) would take from the pool.
  int PagesToReserve(int num_tokens) const;

  // Makes room for `num_tokens` more, in pages that nobody shares. If the last page was shared,
  // appends the copy to run first to `copies`. kNoPages changes nothing. With kNoMemory it may
  // have asked for copies.
  //
  // Among extents it also leaves the pages consecutive, from the start of one, and if they cannot
  // grow where they are, it copies them. Only a sequence that outgrows an extent may have gaps.
  Grant Reserve(int num_tokens, std::vector<PageCopy>& copies);

  // Keeps the first `num_tokens` slots, which must include all that it has published.
  void Truncate(int num_tokens);

  // Makes it a sequence of `num_tokens` whose page i is its present page origins[i], or for
  // kNewPage one that nobody shares. The pages that it lets go of may be those new ones, and keep
  // their contents until something is written. PrepareToRearrange() must have succeeded.
  static constexpr int kNewPage = -1;
  void Rearrange(std::span<const int> origins, int num_tokens);
  // Gives the pages that this would take their memory.
  Grant PrepareToRearrange(std::span<const int> origins) const;

  // Sizes the page table for `num_tokens` in all, so that growing to them allocates nothing.
  void Expect(int num_tokens);

  // Offers the scope's later sequences the pages that `written`, the tokens whose KV is in place,
  // fill whole. A sequence and its forks have one scope.
  void Publish(std::span<const Token> written, CacheScope scope = {});

 private:
  friend class KvCache;
  explicit PageTable(KvCache& cache) : cache_(&cache) {}

  bool MustCopyToAppend() const;
  std::optional<int> FirstPageToMove() const;
  int PagesToReserve(int num_tokens, std::optional<int> first_moved) const;
  bool MoveTo(PageId extent, int first_moved, std::vector<PageCopy>& copies);
  bool OwnLastPage(std::vector<PageCopy>& copies);
  void KeepPages(size_t count);

  KvCache* cache_;
  std::vector<PageId> pages_;
  int num_tokens_ = 0;
  int num_published_pages_ = 0;
  PrefixId published_prefix_ = kEmptyPrefix;
};

// The most extents that a prefix hit may lie in, so that it leaves others to move to.
inline constexpr int kMaxMatchedExtents = 3;

// A pool of pages with a prefix cache. It must outlive its sequences, and checks that it did.
// Not thread-safe: it belongs to the engine thread.
class KvCache {
 public:
  KvCache(int num_pages, int page_size, PoolKnobs knobs = {}, PoolBacking backing = {})
      : page_size_(page_size), pool_(num_pages, page_size, knobs, std::move(backing)) {}
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;
  ~KvCache();

  // A sequence that starts with as many whole pages of `tokens` as the scope has published.
  PageTable Match(std::span<const Token> tokens, CacheScope scope = {});

  int page_size() const { return page_size_; }
  int num_available_pages() const { return pool_.num_available(); }
  int NumHolders(PageId page) const { return pool_.NumHolders(page); }
  const PageCounts& counts() const { return pool_.counts(); }
  void CheckInvariants() const { pool_.CheckInvariants(); }

  // For whoever looks after its memory.
  PagePool& pool() { return pool_; }

 private:
  friend class PageTable;

  const int page_size_;
  PagePool pool_;
};

}  // namespace kvrelay
