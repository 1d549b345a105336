#include "common/kv/prefix_index.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "common/base/check.h"

namespace kvrelay {

PrefixIndex::PrefixIndex(int num_pages, int page_size, uint64_t hash_mask)
    : page_size_(page_size),
      hash_mask_(hash_mask),
      buckets_(num_pages, kNoPage),
      entries_(num_pages),
      tokens_(std::make_unique_for_overwrite<Token[]>(num_pages * page_size_)) {}

size_t PrefixIndex::BucketOf(PrefixId parent, std::span<const Token> tokens) const {
  const uint64_t hash = XXH3_64bits_withSeed(tokens.data(), tokens.size_bytes(), parent);
  return (hash & hash_mask_) % buckets_.size();
}

std::optional<PageId> PrefixIndex::Find(PrefixId parent, std::span<const Token> tokens) const {
  PageId page = buckets_[BucketOf(parent, tokens)];
  for (; page != kNoPage; page = entries_[page].next) {
    if (entries_[page].parent == parent && std::ranges::equal(TokensOf(page), tokens)) return page;
  }
  return std::nullopt;
}

void PrefixIndex::Insert(PrefixId parent, std::span<const Token> tokens, PageId page) {
  Link(page, parent, tokens, ++last_prefix_);
}

void PrefixIndex::Move(PageId from, PageId to) {
  Link(to, entries_[from].parent, TokensOf(from), PrefixOf(from));
  Erase(from);
}

void PrefixIndex::Link(PageId page, PrefixId parent, std::span<const Token> tokens,
                       PrefixId prefix) {
  KVRELAY_CHECK(!Contains(page) && tokens.size() == page_size_);
  std::ranges::copy(tokens, TokensOf(page).begin());
  entries_[page] = {parent, prefix, std::exchange(buckets_[BucketOf(parent, tokens)], page)};
}

void PrefixIndex::Erase(PageId page) {
  KVRELAY_CHECK(Contains(page));
  PageId* link = &buckets_[BucketOf(entries_[page].parent, TokensOf(page))];
  while (*link != page) link = &entries_[*link].next;
  *link = std::exchange(entries_[page], {}).next;
}

}  // namespace kvrelay
