#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/tenant.h"
#include "common/base/token.h"
#include "common/format/fingerprint.h"
#include "common/kv/cache_event.h"
#include "kernels/views.h"

namespace kvrelay {

inline constexpr PageId kNoPage = -1;

// The part of every PrefixKey that stands for the model and the numerics.
uint64_t ModelKey(const Fingerprint& fingerprint, std::string_view numerics_id);

// Sequences share cached pages only within one scope: that of their tenant, and of the LongRoPE
// factors that their KV is computed with.
struct CacheScope {
  Tenant tenant = kNoTenant;
  bool has_long_factors = false;
};

// The tokens from the start of a sequence to the end of one of its pages.
struct Prefix {
  PrefixKey key = 0;
  // Tells apart prefixes whose keys collide. It means nothing outside this index, and is never
  // used twice, so no page can be found after a prefix that has been evicted. 0 stands for none.
  uint64_t serial = 0;
};

// Finds the page that holds given tokens after a given prefix. A hit compares the tokens and the
// serial of the prefix, so a collision of keys can never give wrong KV. All memory is reserved at
// the start. Not thread-safe, except where a method says so.
class PrefixIndex {
 public:
  // Only the bits of a key that are in `hash_mask` count, so that tests can make keys collide.
  PrefixIndex(int num_pages, int page_size, uint64_t model_key, uint64_t hash_mask);

  // The empty prefix, from which the sequences of `scope` start.
  Prefix Root(CacheScope scope) const;

  // The key of each whole page of `tokens`. Thread-safe.
  std::vector<PrefixKey> KeysOf(std::span<const Token> tokens, CacheScope scope) const;
  // About how many leading pages with these keys the index has. It compares no tokens, and may be a
  // few pages short. Thread-safe.
  int EstimateHits(std::span<const PrefixKey> keys) const;

  std::optional<PageId> Find(Prefix parent, std::span<const Token> tokens) const;
  // The page with which `prefix` ends, unless that has left the index.
  std::optional<PageId> LastPageOf(Prefix prefix) const;
  bool Contains(PageId page) const { return PrefixOf(page).serial != 0; }
  // The prefix that ends with `page`.
  Prefix PrefixOf(PageId page) const { return entries_[page].prefix; }

  // Neither the prefix nor the page may be in the index yet.
  void Insert(Prefix parent, std::span<const Token> tokens, PageId page);
  // Hands the entry of `from` to `to`, which holds the same KV.
  void Move(PageId from, PageId to);
  void Erase(PageId page);

  // Starts to record events. The first ones clear the cache and store all that it has now.
  void RecordEvents();
  // Returns those since the last call.
  std::vector<CacheEvent> TakeEvents() { return std::exchange(events_, {}); }

 private:
  struct Entry {
    Prefix prefix;
    Prefix parent;
    PageId next = kNoPage;  // in the same bucket
  };

  PrefixKey KeyAfter(Prefix parent, std::span<const Token> tokens) const;
  size_t BucketOf(PrefixKey key) const { return key % buckets_.size(); }
  size_t HintOf(PrefixKey key) const { return key % hints_.size(); }
  std::span<Token> TokensOf(PageId page) const { return {&tokens_[page * page_size_], page_size_}; }
  void Link(PageId page, Prefix prefix, Prefix parent, std::span<const Token> tokens);
  void Unlink(PageId page);
  void RecordStored(PageId page);

  const size_t page_size_;
  const uint64_t model_key_;
  const uint64_t hash_mask_;
  uint64_t last_serial_ = 0;
  std::vector<PageId> buckets_;
  std::vector<Entry> entries_;       // [num_pages]
  std::unique_ptr<Token[]> tokens_;  // [num_pages][page_size], untouched until used
  // The keys in the index, for other threads to read. A key replaces any other in its place.
  std::vector<std::atomic<PrefixKey>> hints_;
  bool records_events_ = false;
  std::vector<CacheEvent> events_;
};

}  // namespace kvrelay
