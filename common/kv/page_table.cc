#include "common/kv/page_table.h"

#include <algorithm>
#include <utility>

#include "common/base/check.h"
#include "common/base/units.h"
#include "common/kv/kv_manager.h"

namespace kvrelay {
namespace {

int WholePages(int64_t num_shares) {
  return static_cast<int>(CeilDiv(num_shares, PoolShares::kWholePage));
}

}  // namespace

PageTable::PageTable(KvManager& manager)
    : manager_(&manager), state_(manager.pool_), window_(manager.pool_) {}

PageTable::PageTable(PageTable&& other) noexcept : PageTable(*other.manager_) {
  *this = std::move(other);
}

PageTable& PageTable::operator=(PageTable&& other) noexcept {
  KeepPages(0);
  manager_ = other.manager_;
  pages_.swap(other.pages_);
  num_tokens_ = std::exchange(other.num_tokens_, 0);
  num_published_pages_ = std::exchange(other.num_published_pages_, 0);
  published_prefix_ = other.published_prefix_;
  state_ = StateTable(std::move(other.state_));
  window_ = WindowTable(std::move(other.window_));
  return *this;
}

PageTable::~PageTable() { KeepPages(0); }

PagePool& PageTable::pool() const { return manager_->pool_; }
int PageTable::page_size() const { return manager_->page_size(); }

void PageTable::KeepPages(size_t count) {
  // The last page goes first, so that a prefix is evicted only after the pages that follow it.
  for (; pages_.size() > count; pages_.pop_back()) pool().Release(pages_.back());
  window_.Truncate(static_cast<int>(count));
}

bool PageTable::HoldsWindow(int first, int end) const {
  return window_.Holds(first / page_size(), static_cast<int>(CeilDiv(end, page_size())));
}

std::vector<PageId> PageTable::SharedPages() const {
  std::vector<PageId> shared = pages_;
  std::erase_if(shared, [this](PageId page) { return !pool().IsShared(page); });
  return shared;
}

void PageTable::ForEachHeld(absl::FunctionRef<void(PageId)> visit) const {
  for (const PageId page : pages_) visit(page);
  state_.ForEachHeld(visit);
  window_.ForEachHeld(visit);
}

int PageTable::num_held_pages() const {
  int64_t num_shares = std::ssize(pages_) * pool().shares().page();
  const auto add = [&](PageId attachment) { num_shares += pool().SharesOf(attachment); };
  state_.ForEachHeld(add);
  window_.ForEachHeld(add);
  return WholePages(num_shares);
}

PageTable PageTable::Fork(int num_tokens) const {
  KVRELAY_CHECK(num_tokens >= 0 && num_tokens <= num_tokens_);
  PageTable fork(*manager_);
  fork.pages_.assign(pages_.begin(), pages_.begin() + CeilDiv(num_tokens, page_size()));
  fork.num_tokens_ = num_tokens;
  // A shorter fork finds its place in the index again when it next publishes.
  if (num_published_pages_ <= num_tokens / page_size()) {
    fork.num_published_pages_ = num_published_pages_;
    fork.published_prefix_ = published_prefix_;
  }
  for (const PageId page : fork.pages_) pool().Retain(page);
  fork.state_ = state_.Fork(num_tokens);
  fork.window_ = window_.Fork(std::ssize(fork.pages_));
  return fork;
}

PageTable PageTable::Select(std::span<const int> indices, int num_tokens) const {
  KVRELAY_CHECK(std::ssize(indices) == CeilDiv(num_tokens, page_size()));
  PageTable selection(*manager_);
  selection.num_tokens_ = num_tokens;
  for (const int index : indices) {
    pool().Retain(selection.pages_.emplace_back(pages_[index]));
    if (window_.has_window()) selection.window_.Share(window_.PoolIdAt(index));
  }
  if (num_tokens > 0 && state_.next_ != kNoPage) selection.state_.Share(state_.next_, num_tokens);
  return selection;
}

bool PageTable::MustCopyToAppend() const {
  return num_tokens_ % page_size() != 0 && pool().IsShared(pages_.back());
}

std::optional<int> PageTable::FirstPageToMove() const {
  return pool().allocator().FirstPageToMove(pages_, MustCopyToAppend());
}

bool PageTable::AppendsToLastPage(int num_tokens) const {
  return num_tokens > 0 && num_tokens_ % page_size() != 0;
}

int PageTable::PagesToReserve(int num_tokens) const {
  return WholePages(SharesToAppend(num_tokens, FirstPageToMove()) + SharesForState(num_tokens));
}

int PageTable::SharesForState(int num_tokens) const {
  return state_.num_tokens() < num_tokens_ + num_tokens ? state_.SharesToReserve() : 0;
}

int64_t PageTable::SharesToAppend(int num_tokens, std::optional<int> first_moved) const {
  const auto num_pages = static_cast<int>(CeilDiv(num_tokens_ + num_tokens, page_size()));
  const int64_t for_window = window_.SharesToGrow(num_pages, AppendsToLastPage(num_tokens));
  if (num_tokens == 0) return for_window;
  const auto is_shared = [this](PageId page) { return pool().IsShared(page); };
  const int64_t num_copied =
      first_moved ? std::count_if(pages_.begin() + *first_moved, pages_.end(), is_shared)
                  : MustCopyToAppend();
  return (num_pages - std::ssize(pages_) + num_copied) * pool().shares().page() + for_window;
}

// Moves each page i from `first_moved` on to the id first_page + i. The old page is released before
// the new one is taken, so moving a page that nobody shares needs no spare one.
bool PageTable::MoveTo(PageId first_page, int first_moved) {
  // Publishing the new pages will hand them the old ones' entries in the index.
  num_published_pages_ = 0;
  for (int i = first_moved; i < std::ssize(pages_); ++i) {
    if (!pool().Commit(first_page + i)) return false;
    const PageId old_page = pages_[i];
    pool().Release(old_page);
    pages_[i] = pool().Allocate(first_page + i);
    manager_->ops_.emplace_back(CopyOp{old_page, pages_[i]});
  }
  return true;
}

// Makes a partly filled last page safe to write to. Returns false if its copy gets no memory.
bool PageTable::OwnLastPage() {
  if (!MustCopyToAppend()) {
    // A longer sequence may have published it.
    if (num_tokens_ % page_size() != 0) pool().Withdraw(pages_.back());
    return true;
  }
  PageId page = pool().Allocate(pages_.back());
  const bool has_memory = pool().Commit(page);
  if (has_memory) {
    manager_->ops_.emplace_back(CopyOp{pages_.back(), page});
    std::swap(page, pages_.back());
  }
  pool().Release(page);
  return has_memory;
}

Grant PageTable::Reserve(int num_tokens) {
  const std::optional<int> first_moved = num_tokens > 0 ? FirstPageToMove() : std::nullopt;
  const int64_t num_left = pool().num_available_shares() - SharesToAppend(num_tokens, first_moved);
  if (num_left < 0) return Grant::kNoPages;
  if (SharesForState(num_tokens) > num_left) {
    if (!state_.CanWithdraw()) return Grant::kNoPages;
    state_.Withdraw();
  }
  if (SharesForState(num_tokens) > 0 && !state_.Reserve()) return Grant::kNoMemory;

  const bool appends_to_last = AppendsToLastPage(num_tokens);
  const Grant grant = num_tokens > 0 ? Append(num_tokens, first_moved) : Grant::kOk;
  if (grant != Grant::kOk) return grant;
  if (window_.Grow(std::ssize(pages_), appends_to_last, manager_->ops_)) return Grant::kOk;
  Truncate(num_tokens_ - num_tokens);
  return Grant::kNoMemory;
}

Grant PageTable::Append(int num_tokens, std::optional<int> first_moved) {
  std::optional<PageId> first_page;
  if (first_moved) {
    first_page = *first_moved > 0 ? pages_.front() : pool().ClearVacancy();
    if (!first_page) return Grant::kNoPages;
    if (!MoveTo(*first_page, *first_moved)) return Grant::kNoMemory;
  }
  if (!OwnLastPage()) return Grant::kNoMemory;
  while (std::ssize(pages_) * page_size() < num_tokens_ + num_tokens) {
    pages_.push_back(pool().Allocate(pages_.empty() ? first_page.value_or(0) : pages_.back() + 1));
    if (pool().Commit(pages_.back())) continue;
    Truncate(num_tokens_);
    return Grant::kNoMemory;
  }
  num_tokens_ += num_tokens;
  return Grant::kOk;
}

void PageTable::Truncate(int num_tokens) {
  KVRELAY_CHECK(num_tokens <= num_tokens_ && num_tokens >= num_published_pages_ * page_size());
  num_tokens_ = num_tokens;
  KeepPages(CeilDiv(num_tokens, page_size()));
}

void PageTable::HoldAttachments() {
  for (int i = 0; manager_->is_hybrid() && i < std::ssize(pages_); ++i) {
    const PageId snapshot = pool().AttachmentOf(pages_[i]);
    if (snapshot == kNoPage) continue;
    pool().Retain(snapshot);
    state_.pending_.push_back({snapshot, (i + 1) * page_size(), SnapshotKind::kLasting});
  }
  if (!window_.has_window()) return;
  WindowTable regained(pool());
  for (int i = 0; i < std::ssize(pages_); ++i) {
    const PageId held = window_.PoolIdAt(i);
    regained.Share(held == kNoPage ? pool().AttachmentOf(pages_[i]) : held);
  }
  window_ = std::move(regained);
}

void PageTable::Expect(int num_tokens) {
  pages_.reserve(CeilDiv(num_tokens, page_size()));
  if (window_.has_window()) window_.pages_.reserve(pages_.capacity());
}

void PageTable::Publish(std::span<const Token> written, Tenant tenant,
                        const Provenance& provenance) {
  const int num_shareable = provenance.NumShareable(static_cast<int>(written.size()));
  KVRELAY_CHECK(num_shareable <= num_tokens_);
  state_.Publish(num_published_pages_ * page_size(), published_prefix_);
  for (int& page = num_published_pages_; page < num_shareable / page_size(); ++page) {
    const Prefix parent =
        page > 0 ? published_prefix_ : pool().index().Root({tenant, provenance.has_long_factors});
    published_prefix_ =
        pool().Publish(parent, written.subspan(page * page_size(), page_size()), pages_[page]);
    state_.Publish((page + 1) * page_size(), published_prefix_);
    window_.Publish(page, published_prefix_);
  }
  state_.Publish(static_cast<int>(written.size()), std::nullopt);
}

// How many more ids it takes to rearrange the pool's ids `held`. They are first all released, which
// frees those that are not shared.
int64_t PageTable::CountToRearrange(std::span<const PageId> held,
                                    std::span<const int> origins) const {
  int64_t count =
      -std::ranges::count_if(held, [this](PageId page) { return !pool().IsShared(page); });
  for (const int origin : origins) {
    count += origin == EditPlan::kNewPage || !pool().IsShared(held[origin]);
  }
  return count;
}

// Commits the memory of the pages that Rearrange() will take.
Grant PageTable::PrepareToRearrange(std::span<const int> origins) const {
  KVRELAY_CHECK(HoldsWindow(0, num_tokens_));
  int64_t num_shares = CountToRearrange(pages_, origins) * pool().shares().page();
  if (window_.has_window()) {
    std::vector<PageId> held;
    window_.ForEachHeld([&](PageId page) { held.push_back(page); });
    num_shares += CountToRearrange(held, origins) * pool().shares().window_page;
  }
  if (num_shares > pool().num_available_shares()) return Grant::kNoPages;
  // The released pages may stay cached, so every new page may be one that is free now.
  const auto num_new = static_cast<int>(std::ranges::count(origins, EditPlan::kNewPage));
  for (const PageId page : pool().allocator().Upcoming(num_new, pages_.empty() ? 0 : pages_[0])) {
    if (!pool().Commit(page)) return Grant::kNoMemory;
  }
  return pool().CommitAttachments(num_new) ? Grant::kOk : Grant::kNoMemory;
}

// A page that is released here may come back as a new one. It keeps its contents until the edit's
// op runs, which reads every slot before it writes any.
void PageTable::Rearrange(std::span<const int> origins, int num_tokens) {
  KVRELAY_CHECK(std::ssize(origins) == CeilDiv(num_tokens, page_size()));
  std::vector<PageId> pages;
  pages.reserve(pages_.capacity());
  WindowTable window(pool());
  window.pages_.reserve(window_.pages_.capacity());
  for (const int origin : origins) {
    const bool is_new = origin == EditPlan::kNewPage;
    pages.push_back(is_new ? origin : pages_[origin]);
    if (!is_new) pool().Retain(pages.back());
    if (window.has_window()) window.Share(is_new ? kNoPage : window_.PoolIdAt(origin));
  }
  PageId next = pages_.empty() ? 0 : pages_.front();
  KeepPages(0);
  for (PageId& page : pages) {
    if (page == EditPlan::kNewPage) next = page = pool().Allocate(next);
  }
  for (PageId& page : window.pages_) {
    if (page == kNoPage) page = pool().StoreIdOf(pool().AllocateAttachment());
    KVRELAY_CHECK(page != kNoPage);
  }
  pages_ = std::move(pages);
  window_ = std::move(window);
  num_tokens_ = num_tokens;
  num_published_pages_ = 0;
}

}  // namespace kvrelay
