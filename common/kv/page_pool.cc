#include "common/kv/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/check.h"
#include "common/base/units.h"

namespace kvrelay {

PagePool::PagePool(const KvManagerOptions& options)
    : commit_(options.commit),
      commit_attachment_(options.commit_attachment),
      shares_(options.shares),
      allocator_(options.layout.has_extents()
                     ? CreateContiguousAllocator(options.layout)
                     : CreatePagedAllocator(shares_.MaxPages(options.num_pages),
                                            options.knobs.highest_pages_first)),
      first_attachment_(allocator_->num_ids()),
      free_attachments_(shares_.MaxAttachments(options.num_pages)),
      pages_(first_attachment_ + free_attachments_.size() + 1),
      index_(allocator_->num_ids(), options.page_size, options.model_key, options.knobs.hash_mask),
      num_shares_{.free = int64_t{options.num_pages} * PoolShares::kWholePage} {
  KVRELAY_CHECK(allocator_->num_ids() >= shares_.MaxPages(options.num_pages));
  std::iota(free_attachments_.rbegin(), free_attachments_.rend(), 0);
  pages_[sentinel()] = {.older = sentinel(), .newer = sentinel()};
}

// The rounding keeps the sum of the first three at the pool's size.
PageCounts PagePool::counts() const {
  constexpr int64_t kWhole = PoolShares::kWholePage;
  const int64_t num_free = num_shares_.free / kWhole;
  return {.num_free = static_cast<int>(num_free),
          .num_cached = static_cast<int>(num_available_shares() / kWhole - num_free),
          .num_in_use = static_cast<int>(CeilDiv(num_shares_.in_use, kWhole)),
          .num_shared = static_cast<int>(CeilDiv(num_shares_.shared, kWhole)),
          .num_evictions = num_shares_.evicted / kWhole};
}

PageId PagePool::Allocate(PageId wanted) {
  KVRELAY_CHECK(num_available_shares() >= shares_.page());
  while (num_shares_.free < shares_.page()) Evict(1);
  const PageId page = allocator_->Allocate(wanted);
  num_shares_.free -= shares_.page();
  num_shares_.in_use += shares_.page();
  pages_[page].num_refs = 1;
  return page;
}

PageId PagePool::AllocateAttachment() {
  if (num_available_shares() < shares_.attachment()) return kNoPage;
  while (num_shares_.free < shares_.attachment()) Evict(1);
  if (!CommitAttachments(1)) return kNoPage;
  const PageId attachment = PoolIdOf(free_attachments_.back());
  free_attachments_.pop_back();
  num_shares_.free -= shares_.attachment();
  num_shares_.in_use += shares_.attachment();
  pages_[attachment].num_refs = 1;
  return attachment;
}

bool PagePool::CommitAttachments(int count) {
  const auto next = free_attachments().last(std::min<size_t>(count, free_attachments_.size()));
  return std::ranges::all_of(next, std::ref(commit_attachment_));
}

void PagePool::Retain(PageId page) {
  const int num_refs = ++pages_[page].num_refs;
  if (num_refs == 2) num_shares_.shared += SharesOf(page);
  if (num_refs > 1) return;
  KVRELAY_CHECK(IsPublished(page));
  RemoveFromCached(page);
  num_shares_.in_use += SharesOf(page);
  if (!IsAttachment(page)) allocator_->OnHeld(page);
}

void PagePool::Release(PageId page) {
  const int num_refs = --pages_[page].num_refs;
  KVRELAY_CHECK(num_refs >= 0);
  if (num_refs == 1) num_shares_.shared -= SharesOf(page);
  if (num_refs > 0) return;
  num_shares_.in_use -= SharesOf(page);
  if (!IsAttachment(page)) allocator_->OnReleased(page);
  if (!IsPublished(page)) return Free(page);
  AddToCached(page);

  // A hit ends at a snapshot, so one must not be evicted long before the pages that lead to it.
  const PageId snapshot = shares_.state == 0 || IsAttachment(page) ? kNoPage : AttachmentOf(page);
  if (snapshot == kNoPage || NumHolders(snapshot) > 0) return;
  RemoveFromCached(snapshot);
  AddToCached(snapshot);
}

bool PagePool::Commit(PageId page) {
  allocator_->OnCommitted(page);
  return commit_(page);
}

std::optional<PageId> PagePool::ClearVacancy() {
  std::optional<PageAllocator::Vacancy> vacancy = allocator_->FindVacancy();
  if (!vacancy) return std::nullopt;
  for (PageId page = vacancy->first; vacancy->num_cached > 0; ++page) {
    if (!index_.Contains(page)) continue;
    EvictPage(page);
    --vacancy->num_cached;
  }
  return vacancy->first;
}

Prefix PagePool::Publish(Prefix parent, std::span<const Token> tokens, PageId page) {
  if (index_.Contains(page)) return index_.PrefixOf(page);  // a fork has published it
  const std::optional<PageId> twin = index_.Find(parent, tokens);
  if (!twin) {
    index_.Insert(parent, tokens, page);
  } else if (pages_[*twin].num_refs > 0) {
    return index_.PrefixOf(*twin);
  } else {
    // If the cached twin stayed, it would be evicted before the pages that follow it, and nothing
    // could find those any more.
    RemoveFromCached(*twin);
    index_.Move(*twin, page);
    std::swap(pages_[page].partner, pages_[*twin].partner);
    if (AttachmentOf(page) != kNoPage) pages_[AttachmentOf(page)].partner = page;
    Free(*twin);
  }
  return index_.PrefixOf(page);
}

bool PagePool::IsPublished(PageId page) const {
  return IsAttachment(page) ? pages_[page].partner != kNoPage : index_.Contains(page);
}

void PagePool::Withdraw(PageId page) {
  if (!IsPublished(page)) return;
  if (IsAttachment(page)) {
    pages_[std::exchange(pages_[page].partner, kNoPage)].partner = kNoPage;
    return;
  }
  DetachFrom(page);
  index_.Erase(page);
}

bool PagePool::Attach(Prefix prefix, PageId attachment) {
  const std::optional<PageId> page = index_.LastPageOf(prefix);
  if (!page || AttachmentOf(*page) != kNoPage || IsPublished(attachment)) return false;
  pages_[*page].partner = attachment;
  pages_[attachment].partner = *page;
  return true;
}

void PagePool::Detach(Prefix prefix) {
  if (const std::optional<PageId> page = index_.LastPageOf(prefix)) DetachFrom(*page);
}

void PagePool::DetachFrom(PageId page) {
  const PageId attachment = AttachmentOf(page);
  if (attachment == kNoPage) return;
  Withdraw(attachment);
  if (NumHolders(attachment) > 0) return;
  RemoveFromCached(attachment);
  Free(attachment);
}

void PagePool::AddToCached(PageId page) {
  const PageId newest = pages_[sentinel()].older;
  pages_[page] = {
      .older = newest, .newer = sentinel(), .period = period_, .partner = pages_[page].partner};
  pages_[newest].newer = page;
  pages_[sentinel()].older = page;
  num_shares_.cached += SharesOf(page);
}

void PagePool::RemoveFromCached(PageId page) {
  const Page& entry = pages_[page];
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  num_shares_.cached -= SharesOf(page);
}

void PagePool::Free(PageId page) {
  if (IsAttachment(page)) {
    free_attachments_.push_back(StoreIdOf(page));
  } else {
    allocator_->Free(page);
  }
  num_shares_.free += SharesOf(page);
}

void PagePool::EvictPage(PageId page) {
  const int64_t num_free = num_shares_.free;
  RemoveFromCached(page);
  Withdraw(page);
  Free(page);
  num_shares_.evicted += num_shares_.free - num_free;
}

void PagePool::Evict(int count) {
  for (; count > 0 && num_shares_.cached > 0; --count) EvictPage(oldest_cached());
}

void PagePool::Expire(int num_periods) {
  ++period_;
  while (num_shares_.cached > 0 && period_ - pages_[oldest_cached()].period > num_periods) Evict(1);
}

void PagePool::CheckInvariants() const {
  std::vector<int> num_listings(sentinel());
  int64_t num_cached = 0;
  for (PageId page = oldest_cached(); page != sentinel(); page = pages_[page].newer) {
    ++num_listings[page];
    num_cached += SharesOf(page);
  }
  std::vector<int> num_free_listings(sentinel());
  for (const PageId id : free_attachments_) ++num_free_listings[PoolIdOf(id)];
  int64_t num_shared = 0, num_in_use = 0;
  for (PageId page = 0; page < sentinel(); ++page) {
    const bool is_held = NumHolders(page) > 0;
    const bool is_cached = !is_held && IsPublished(page);
    KVRELAY_CHECK(num_listings[page] == (is_cached ? 1 : 0));
    const bool is_free =
        IsAttachment(page) ? num_free_listings[page] == 1 : allocator_->IsFree(page);
    KVRELAY_CHECK(is_free == (!is_held && !is_cached));
    const PageId partner = pages_[page].partner;
    KVRELAY_CHECK(partner == kNoPage || (pages_[partner].partner == page && IsPublished(page)));
    num_shared += IsShared(page) ? SharesOf(page) : 0;
    num_in_use += is_held ? SharesOf(page) : 0;
  }
  KVRELAY_CHECK(num_shares_.cached == num_cached);
  KVRELAY_CHECK(num_shares_.in_use == num_in_use);
  KVRELAY_CHECK(num_shares_.shared == num_shared);
  allocator_->CheckInvariants([this](PageId page) { return NumHolders(page) > 0; });
}

}  // namespace kvrelay
