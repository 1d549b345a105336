#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/tenant.h"
#include "common/base/token.h"
#include "kernels/views.h"

namespace kvrelay {

// Names the tokens from the start of a sequence to the end of one of its pages. Never reused, so
// nothing can be found under a prefix that has been forgotten.
using PrefixId = uint64_t;
inline constexpr PrefixId kEmptyPrefix = 0;

// Sequences share cached pages only within one scope: that of their tenant and of the LongRoPE
// factors that their KV is computed with.
struct CacheScope {
  // NOLINTNEXTLINE(google-explicit-constructor): for most models, the tenant is the whole scope.
  constexpr CacheScope(Tenant owner = kNoTenant, bool is_long = false)
      : tenant(owner), has_long_factors(is_long) {}

  Tenant tenant;
  bool has_long_factors;
};

// Where the scope's sequences start. The ids of pages count up from 1, and never get that high.
constexpr PrefixId RootOf(CacheScope scope) {
  return uint64_t{1} << 63 | scope.tenant << 1 | (scope.has_long_factors ? 1 : 0);
}

// Finds the page that holds given tokens after a given prefix. A hit compares both, so the hash
// affects speed alone. Each page has its place from the start, so nothing is allocated later.
// Not thread-safe.
class PrefixIndex {
 public:
  PrefixIndex(int num_pages, int page_size, uint64_t hash_mask);

  std::optional<PageId> Find(PrefixId parent, std::span<const Token> tokens) const;

  // Neither the key nor the page may be in the index yet.
  void Insert(PrefixId parent, std::span<const Token> tokens, PageId page);

  // Hands the entry of `from` to `to`, which holds the same KV.
  void Move(PageId from, PageId to);

  void Erase(PageId page);
  bool Contains(PageId page) const { return PrefixOf(page) != kEmptyPrefix; }
  // Up to the end of the page.
  PrefixId PrefixOf(PageId page) const { return entries_[page].prefix; }

 private:
  static constexpr PageId kNoPage = -1;

  struct Entry {
    PrefixId parent = kEmptyPrefix;
    PrefixId prefix = kEmptyPrefix;
    PageId next = kNoPage;  // in the same bucket
  };

  size_t BucketOf(PrefixId parent, std::span<const Token> tokens) const;
  std::span<Token> TokensOf(PageId page) const { return {&tokens_[page * page_size_], page_size_}; }
  void Link(PageId page, PrefixId parent, std::span<const Token> tokens, PrefixId prefix);

  const size_t page_size_;
  const uint64_t hash_mask_;
  PrefixId last_prefix_ = kEmptyPrefix;
  std::vector<PageId> buckets_;
  std::vector<Entry> entries_;       // [num_pages]
  std::unique_ptr<Token[]> tokens_;  // [num_pages][page_size], untouched until used
};

}  // namespace kvrelay
