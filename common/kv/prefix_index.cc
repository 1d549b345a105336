#include "common/kv/prefix_index.h"

#include <xxhash.h>

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/check.h"

namespace kvrelay {
namespace {

// Marks the serial of an empty prefix. Those of pages count up from 1, and never reach it.
constexpr uint64_t kRootSerialBit = uint64_t{1} << 63;

}  // namespace

uint64_t ModelKey(const Fingerprint& fingerprint, std::string_view numerics_id) {
  uint64_t key = XXH3_64bits(numerics_id.data(), numerics_id.size());
  for (const auto& [name, field] : kFingerprintFields) {
    const std::string& value = fingerprint.*field;
    key = XXH3_64bits_withSeed(value.data(), value.size(), key);
  }
  return key;
}

PrefixIndex::PrefixIndex(int num_pages, int page_size, uint64_t model_key, uint64_t hash_mask)
    : page_size_(page_size),
      model_key_(model_key),
      hash_mask_(hash_mask),
      buckets_(num_pages, kNoPage),
      entries_(num_pages),
      tokens_(std::make_unique_for_overwrite<Token[]>(num_pages * page_size_)),
      hints_(2 * buckets_.size()) {}

Prefix PrefixIndex::Root(CacheScope scope) const {
  const uint64_t fields[] = {scope.tenant, scope.has_long_factors};
  return {.key = XXH3_64bits_withSeed(fields, sizeof fields, model_key_),
          .serial = kRootSerialBit | fields[0] << 1 | fields[1]};
}

PrefixKey PrefixIndex::KeyAfter(Prefix parent, std::span<const Token> tokens) const {
  return XXH3_64bits_withSeed(tokens.data(), tokens.size_bytes(), parent.key) & hash_mask_;
}

std::vector<PrefixKey> PrefixIndex::KeysOf(std::span<const Token> tokens, CacheScope scope) const {
  std::vector<PrefixKey> keys;
  for (Prefix prefix = Root(scope); tokens.size() >= page_size_;
       tokens = tokens.subspan(page_size_)) {
    prefix.key = keys.emplace_back(KeyAfter(prefix, tokens.first(page_size_)));
  }
  return keys;
}

int PrefixIndex::EstimateHits(std::span<const PrefixKey> keys) const {
  // A prefix outlives the pages that follow it, so the last key that is present vouches for the
  // earlier ones, whose hints may have been replaced.
  const auto is_present = [this](PrefixKey key) { return hints_[HintOf(key)] == key; };
  return static_cast<int>(keys.rend() - std::find_if(keys.rbegin(), keys.rend(), is_present));
}

std::optional<PageId> PrefixIndex::Find(Prefix parent, std::span<const Token> tokens) const {
  const PrefixKey key = KeyAfter(parent, tokens);
  for (PageId page = buckets_[BucketOf(key)]; page != kNoPage; page = entries_[page].next) {
    const Entry& entry = entries_[page];
    if (entry.prefix.key == key && entry.parent.serial == parent.serial &&
        std::ranges::equal(TokensOf(page), tokens)) {
      return page;
    }
  }
  return std::nullopt;
}

std::optional<PageId> PrefixIndex::LastPageOf(Prefix prefix) const {
  for (PageId page = buckets_[BucketOf(prefix.key)]; page != kNoPage; page = entries_[page].next) {
    if (PrefixOf(page).serial == prefix.serial) return page;
  }
  return std::nullopt;
}

void PrefixIndex::Insert(Prefix parent, std::span<const Token> tokens, PageId page) {
  Link(page, {KeyAfter(parent, tokens), ++last_serial_}, parent, tokens);
  if (records_events_) RecordStored(page);
}

void PrefixIndex::Move(PageId from, PageId to) {
  const Entry entry = entries_[from];
  Unlink(from);
  Link(to, entry.prefix, entry.parent, TokensOf(from));
}

void PrefixIndex::Erase(PageId page) {
  const PrefixKey key = PrefixOf(page).key;
  Unlink(page);
  if (!records_events_) return;
  // A page that has outlived its parent can have a twin, under a parent that was computed again.
  for (PageId other = buckets_[BucketOf(key)]; other != kNoPage; other = entries_[other].next) {
    if (PrefixOf(other).key == key) return;
  }
  if (events_.empty() || events_.back().kind != CacheEvent::kRemoved) {
    events_.push_back({CacheEvent::kRemoved});
  }
  events_.back().keys.push_back(key);
}

void PrefixIndex::Link(PageId page, Prefix prefix, Prefix parent, std::span<const Token> tokens) {
  KVRELAY_CHECK(!Contains(page) && tokens.size() == page_size_);
  std::ranges::copy(tokens, TokensOf(page).begin());
  entries_[page] = {prefix, parent, std::exchange(buckets_[BucketOf(prefix.key)], page)};
  hints_[HintOf(prefix.key)] = prefix.key;
}

void PrefixIndex::Unlink(PageId page) {
  KVRELAY_CHECK(Contains(page));
  PrefixKey key = PrefixOf(page).key;
  PageId* link = &buckets_[BucketOf(key)];
  hints_[HintOf(key)].compare_exchange_strong(key, 0);
  while (*link != page) link = &entries_[*link].next;
  *link = std::exchange(entries_[page], {}).next;
}

void PrefixIndex::RecordEvents() {
  records_events_ = true;
  events_.push_back({CacheEvent::kCleared});
  std::vector<PageId> pages;
  for (PageId page = 0; page < std::ssize(entries_); ++page) {
    if (Contains(page)) pages.push_back(page);
  }
  // A parent has a lower serial than its children.
  std::ranges::sort(pages, {}, [this](PageId page) { return PrefixOf(page).serial; });
  for (const PageId page : pages) RecordStored(page);
}

void PrefixIndex::RecordStored(PageId page) {
  const Entry& entry = entries_[page];
  std::optional<PrefixKey> parent;
  if ((entry.parent.serial & kRootSerialBit) == 0) parent = entry.parent.key;
  const bool continues = !events_.empty() && events_.back().kind == CacheEvent::kStored &&
                         events_.back().keys.back() == parent;
  if (!continues) events_.push_back({.kind = CacheEvent::kStored, .parent = parent});
  CacheEvent& event = events_.back();
  event.keys.push_back(entry.prefix.key);
  event.tokens.insert(event.tokens.end(), TokensOf(page).begin(), TokensOf(page).end());
}

}  // namespace kvrelay
