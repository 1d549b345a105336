#include "common/kv/kv_cache.h"

#include <algorithm>
#include <utility>

#include "common/base/check.h"
#include "common/base/units.h"

namespace kvrelay {

PageTable::PageTable(PageTable&& other) noexcept { *this = std::move(other); }

PageTable& PageTable::operator=(PageTable&& other) noexcept {
  KeepPages(0);
  cache_ = other.cache_;
  pages_.swap(other.pages_);
  num_tokens_ = std::exchange(other.num_tokens_, 0);
  num_published_pages_ = std::exchange(other.num_published_pages_, 0);
  published_prefix_ = std::exchange(other.published_prefix_, kEmptyPrefix);
  return *this;
}

PageTable::~PageTable() { KeepPages(0); }

void PageTable::KeepPages(size_t count) {
  // Last page first, so that a prefix is evicted only after the pages that follow it.
  for (; pages_.size() > count; pages_.pop_back()) cache_->pool_.Release(pages_.back());
}

PageTable PageTable::Fork(int num_tokens) const {
  KVRELAY_CHECK(num_tokens >= 0 && num_tokens <= num_tokens_);
  PageTable fork(*cache_);
  fork.pages_.assign(pages_.begin(), pages_.begin() + CeilDiv(num_tokens, cache_->page_size_));
  fork.num_tokens_ = num_tokens;
  // A shorter fork finds its place in the index again when it next publishes.
  if (num_published_pages_ <= num_tokens / cache_->page_size_) {
    fork.num_published_pages_ = num_published_pages_;
    fork.published_prefix_ = published_prefix_;
  }
  for (const PageId page : fork.pages_) cache_->pool_.Retain(page);
  return fork;
}

PageTable PageTable::Select(std::span<const int> places, int num_tokens) const {
  KVRELAY_CHECK(std::ssize(places) == CeilDiv(num_tokens, cache_->page_size_));
  PageTable selection(*cache_);
  selection.num_tokens_ = num_tokens;
  for (const int place : places) cache_->pool_.Retain(selection.pages_.emplace_back(pages_[place]));
  return selection;
}

std::vector<PageId> PageTable::SharedPages() const {
  std::vector<PageId> shared = pages_;
  std::erase_if(shared, [this](PageId page) { return !cache_->pool_.IsShared(page); });
  return shared;
}

Grant PageTable::PrepareToRearrange(std::span<const int> origins) const {
  int num_pages = std::ssize(SharedPages()) - std::ssize(pages_);  // if it let go of all of them
  for (const int origin : origins) {
    num_pages += origin == kNewPage || !cache_->pool_.IsShared(pages_[origin]);
  }
  PagePool& pool = cache_->pool_;
  if (num_pages > pool.num_available()) return Grant::kNoPages;
  // Free pages may be taken before those that it lets go of, which may stay cached.
  const auto num_new = static_cast<int>(std::ranges::count(origins, kNewPage));
  const PageId wanted = pages_.empty() ? 0 : pages_.front();
  return pool.CommitUpcoming(num_new, wanted) ? Grant::kOk : Grant::kNoMemory;
}

void PageTable::Rearrange(std::span<const int> origins, int num_tokens) {
  KVRELAY_CHECK(std::ssize(origins) == CeilDiv(num_tokens, cache_->page_size_));
  PagePool& pool = cache_->pool_;
  std::vector<PageId> pages;
  pages.reserve(pages_.capacity());
  for (const int origin : origins) {
    pages.push_back(origin == kNewPage ? kNewPage : pages_[origin]);
    if (origin != kNewPage) pool.Retain(pages.back());
  }
  PageId next = pages_.empty() ? 0 : pages_.front();
  KeepPages(0);
  for (PageId& page : pages) {
    if (page == kNewPage) next = page = pool.Allocate(next);
  }
  pages_ = std::move(pages);
  num_tokens_ = num_tokens;
  num_published_pages_ = 0;
  published_prefix_ = kEmptyPrefix;
}

bool PageTable::MustCopyToAppend() const {
  return num_tokens_ % cache_->page_size_ != 0 && cache_->pool_.IsShared(pages_.back());
}

// Nothing if it can grow where it lies. Its leading pages stay if they have an extent to
// themselves, so a move that was cut short goes on from there.
std::optional<int> PageTable::FirstPageToMove() const {
  const PagePool& pool = cache_->pool_;
  if (!pool.layout().has_extents()) return std::nullopt;
  if (pages_.empty() || pages_.front() % pool.layout().extent_pages != 0) return 0;
  int num_leading = 1;
  while (num_leading < std::ssize(pages_) && pages_[num_leading] == pages_.front() + num_leading) {
    ++num_leading;
  }
  if (pool.NumNeighbours(pages_.front()) != num_leading) return 0;
  if (num_leading < std::ssize(pages_)) return num_leading;
  return MustCopyToAppend() ? std::optional(0) : std::nullopt;
}

int PageTable::PagesToReserve(int num_tokens) const {
  return num_tokens == 0 ? 0 : PagesToReserve(num_tokens, FirstPageToMove());
}

int PageTable::PagesToReserve(int num_tokens, std::optional<int> first_moved) const {
  const auto is_shared = [this](PageId page) { return cache_->pool_.IsShared(page); };
  const int64_t num_copied =
      first_moved ? std::count_if(pages_.begin() + *first_moved, pages_.end(), is_shared)
                  : MustCopyToAppend();
  return CeilDiv(num_tokens_ + num_tokens, cache_->page_size_) - std::ssize(pages_) + num_copied;
}

// Each page is let go before its successor is taken, so one that nobody shares costs none.
bool PageTable::MoveTo(PageId extent, int first_moved, std::vector<PageCopy>& copies) {
  PagePool& pool = cache_->pool_;
  // Publishing them anew hands the old pages' places in the index to these.
  num_published_pages_ = 0;
  for (int i = first_moved; i < std::ssize(pages_); ++i) {
    if (!pool.Commit(extent + i)) return false;
    pool.Release(pages_[i]);
    copies.push_back({.from = pages_[i], .to = pool.Allocate(extent + i)});
    pages_[i] = copies.back().to;
  }
  return true;
}

bool PageTable::OwnLastPage(std::vector<PageCopy>& copies) {
  PagePool& pool = cache_->pool_;
  if (!MustCopyToAppend()) {
    // A longer sequence may have published it.
    if (num_tokens_ % cache_->page_size_ != 0) pool.Withdraw(pages_.back());
    return true;
  }
  PageId page = pool.Allocate(pages_.back());
  const bool has_memory = pool.Commit(page);
  if (has_memory) {
    copies.push_back({.from = pages_.back(), .to = page});
    std::swap(page, pages_.back());
  }
  pool.Release(page);
  return has_memory;
}

Grant PageTable::Reserve(int num_tokens, std::vector<PageCopy>& copies) {
  if (num_tokens == 0) return Grant::kOk;
  PagePool& pool = cache_->pool_;
  const std::optional<int> first_moved = FirstPageToMove();
  if (PagesToReserve(num_tokens, first_moved) > pool.num_available()) return Grant::kNoPages;
  std::optional<PageId> first;
  if (first_moved) {
    first = *first_moved > 0 ? pages_.front() : pool.VacateExtent();
    if (!first) return Grant::kNoPages;
    if (!MoveTo(*first, *first_moved, copies)) return Grant::kNoMemory;
  }
  if (!OwnLastPage(copies)) return Grant::kNoMemory;
  while (std::ssize(pages_) * cache_->page_size_ < num_tokens_ + num_tokens) {
    pages_.push_back(pool.Allocate(pages_.empty() ? first.value_or(0) : pages_.back() + 1));
    if (pool.Commit(pages_.back())) continue;
    Truncate(num_tokens_);
    return Grant::kNoMemory;
  }
  num_tokens_ += num_tokens;
  return Grant::kOk;
}

void PageTable::Truncate(int num_tokens) {
  KVRELAY_CHECK(num_tokens <= num_tokens_ &&
                num_tokens >= num_published_pages_ * cache_->page_size_);
  num_tokens_ = num_tokens;
  KeepPages(CeilDiv(num_tokens, cache_->page_size_));
}

void PageTable::Expect(int num_tokens) { pages_.reserve(CeilDiv(num_tokens, cache_->page_size_)); }

void PageTable::Publish(std::span<const Token> written, CacheScope scope) {
  KVRELAY_CHECK(std::ssize(written) <= num_tokens_);
  const size_t page_size = cache_->page_size_;
  if (num_published_pages_ == 0) published_prefix_ = RootOf(scope);
  for (int& page = num_published_pages_; (page + 1) * page_size <= written.size(); ++page) {
    published_prefix_ = cache_->pool_.Publish(
        published_prefix_, written.subspan(page * page_size, page_size), pages_[page]);
  }
}

KvCache::~KvCache() { KVRELAY_CHECK(counts().num_in_use == 0); }

PageTable KvCache::Match(std::span<const Token> tokens, CacheScope scope) {
  PageTable sequence(*this);
  sequence.published_prefix_ = RootOf(scope);
  int num_extents = 1;
  for (; std::ssize(tokens) >= page_size_; tokens = tokens.subspan(page_size_)) {
    const std::optional<PageId> hit =
        pool_.index().Find(sequence.published_prefix_, tokens.first(page_size_));
    if (!hit) break;
    if (pool_.layout().has_extents() && !sequence.pages_.empty()) {
      num_extents += *hit != sequence.pages_.back() + 1;
      if (num_extents > kMaxMatchedExtents) break;
    }
    pool_.Retain(*hit);
    sequence.pages_.push_back(*hit);
    sequence.num_tokens_ += page_size_;
    sequence.published_prefix_ = pool_.index().PrefixOf(*hit);
    ++sequence.num_published_pages_;
  }
  return sequence;
}

}  // namespace kvrelay
