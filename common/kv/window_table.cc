#include "common/kv/window_table.h"

#include <algorithm>

#include "common/kv/page_pool.h"

namespace kvrelay {

// `other` gets what this table held, and releases it.
WindowTable& WindowTable::operator=(WindowTable&& other) noexcept {
  std::swap(pool_, other.pool_);
  pages_.swap(other.pages_);
  std::swap(num_released_, other.num_released_);
  std::swap(wanted_, other.wanted_);
  return *this;
}

bool WindowTable::has_window() const { return pool_->shares().window_page > 0; }
PageId WindowTable::PoolIdAt(int index) const { return pool_->PoolIdOf(pages_[index]); }

void WindowTable::ForEachHeld(absl::FunctionRef<void(PageId)> visit) const {
  for (int i = num_released_; i < std::ssize(pages_); ++i) {
    if (pages_[i] != kNoPage) visit(PoolIdAt(i));
  }
}

bool WindowTable::Holds(int first, int end) const {
  if (!has_window() || first >= end) return true;
  return std::count(pages_.begin() + first, pages_.begin() + end, kNoPage) == 0;
}

void WindowTable::ReleaseBefore(int index) {
  for (; num_released_ < std::min<int>(index, std::ssize(pages_)); ++num_released_) {
    if (pages_[num_released_] == kNoPage) continue;
    pool_->Release(PoolIdAt(num_released_));
    pages_[num_released_] = kNoPage;
  }
}

void WindowTable::Share(PageId page) {
  if (page != kNoPage) pool_->Retain(page);
  pages_.push_back(pool_->StoreIdOf(page));
}

WindowTable WindowTable::Fork(int num_pages) const {
  WindowTable fork(*pool_);
  for (int i = 0; has_window() && i < num_pages; ++i) fork.Share(PoolIdAt(i));
  return fork;
}

void WindowTable::Truncate(int num_pages) {
  for (; std::ssize(pages_) > num_pages; pages_.pop_back()) {
    if (pages_.back() != kNoPage) pool_->Release(pool_->PoolIdOf(pages_.back()));
  }
  num_released_ = std::min(num_released_, num_pages);
}

SlotRange WindowTable::Missing(int num_pages) const {
  const int end = has_window() ? std::min(num_pages, wanted_.end) : 0;
  int first = end;
  while (first > wanted_.begin && (first > std::ssize(pages_) || pages_[first - 1] == kNoPage)) {
    --first;
  }
  return {first, end};
}

int64_t WindowTable::SharesToGrow(int num_pages, bool appends_to_last) const {
  const bool copies = appends_to_last && has_window() && pages_.back() != kNoPage &&
                      pool_->IsShared(pool_->PoolIdOf(pages_.back()));
  return int64_t{Missing(num_pages).size() + copies} * pool_->shares().window_page;
}

bool WindowTable::Grow(int num_pages, bool appends_to_last, std::vector<KvOp>& ops) {
  if (!has_window()) return true;
  if (appends_to_last && !OwnLastPage(ops)) return false;
  const SlotRange missing = Missing(num_pages);
  pages_.resize(num_pages, kNoPage);
  for (int i = missing.begin; i < missing.end; ++i) {
    pages_[i] = pool_->StoreIdOf(pool_->AllocateAttachment());
    if (pages_[i] == kNoPage) return false;
  }
  return true;
}

bool WindowTable::OwnLastPage(std::vector<KvOp>& ops) {
  const PageId last = pool_->PoolIdOf(pages_.back());
  if (last == kNoPage) return true;
  if (!pool_->IsShared(last)) {
    pool_->Withdraw(last);  // A longer sequence may have published it.
    return true;
  }
  const PageId copy = pool_->StoreIdOf(pool_->AllocateAttachment());
  if (copy == kNoPage) return false;
  ops.emplace_back(CopyOp{std::exchange(pages_.back(), copy), copy, /*is_window_page=*/true});
  pool_->Release(last);
  return true;
}

void WindowTable::Publish(int index, Prefix prefix) {
  if (has_window() && pages_[index] != kNoPage) pool_->Attach(prefix, PoolIdAt(index));
}

}  // namespace kvrelay
