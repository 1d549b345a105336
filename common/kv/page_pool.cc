#include "common/kv/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/check.h"

namespace kvrelay {

PagePool::PagePool(const KvManagerOptions& options)
    : commit_(options.commit),
      commit_state_(options.commit_state),
      allocator_(options.layout.has_extents()
                     ? CreateContiguousAllocator(options.layout)
                     : CreatePagedAllocator(options.num_pages, options.knobs.highest_pages_first)),
      pages_per_state_(options.pages_per_state),
      first_state_(allocator_->num_ids()),
      free_states_(pages_per_state_ > 0 ? options.num_pages / pages_per_state_ : 0),
      pages_(first_state_ + free_states_.size() + 1),
      index_(allocator_->num_ids(), options.page_size, options.model_key, options.knobs.hash_mask),
      counts_{.num_free = options.num_pages} {
  KVRELAY_CHECK(allocator_->num_ids() >= options.num_pages);
  std::iota(free_states_.rbegin(), free_states_.rend(), 0);
  pages_[sentinel()] = {.older = sentinel(), .newer = sentinel()};
}

PageId PagePool::Allocate(PageId wanted) {
  KVRELAY_CHECK(num_available() > 0);
  if (counts_.num_free == 0) Evict(1);
  const PageId page = allocator_->Allocate(wanted);
  --counts_.num_free;
  ++counts_.num_in_use;
  pages_[page].num_refs = 1;
  return page;
}

PageId PagePool::AllocateState() {
  if (num_available() < pages_per_state_) return kNoPage;
  while (counts_.num_free < pages_per_state_) Evict(1);
  if (!commit_state_(free_states_.back())) return kNoPage;
  const PageId state = first_state_ + free_states_.back();
  free_states_.pop_back();
  counts_.num_free -= pages_per_state_;
  counts_.num_in_use += pages_per_state_;
  pages_[state].num_refs = 1;
  return state;
}

void PagePool::Retain(PageId page) {
  const int num_refs = ++pages_[page].num_refs;
  if (num_refs == 2) counts_.num_shared += WeightOf(page);
  if (num_refs > 1) return;
  KVRELAY_CHECK(IsPublished(page));
  RemoveFromCached(page);
  counts_.num_in_use += WeightOf(page);
  if (!IsState(page)) allocator_->OnHeld(page);
}

void PagePool::Release(PageId page) {
  const int num_refs = --pages_[page].num_refs;
  KVRELAY_CHECK(num_refs >= 0);
  if (num_refs == 1) counts_.num_shared -= WeightOf(page);
  if (num_refs > 0) return;
  counts_.num_in_use -= WeightOf(page);
  if (!IsState(page)) allocator_->OnReleased(page);
  if (!IsPublished(page)) return Free(page);
  AddToCached(page);

  // A hit ends at a snapshot, so one must not be evicted long before the pages that lead to it.
  const PageId snapshot = IsState(page) ? kNoPage : SnapshotOf(page);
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
    if (SnapshotOf(page) != kNoPage) pages_[SnapshotOf(page)].partner = page;
    Free(*twin);
  }
  return index_.PrefixOf(page);
}

bool PagePool::IsPublished(PageId page) const {
  return IsState(page) ? pages_[page].partner != kNoPage : index_.Contains(page);
}

void PagePool::Withdraw(PageId page) {
  if (!IsPublished(page)) return;
  if (IsState(page)) {
    pages_[std::exchange(pages_[page].partner, kNoPage)].partner = kNoPage;
    return;
  }
  DropSnapshotOf(page);
  index_.Erase(page);
}

bool PagePool::PublishSnapshot(Prefix prefix, PageId state) {
  const std::optional<PageId> page = index_.LastPageOf(prefix);
  if (!page || SnapshotOf(*page) != kNoPage || IsPublished(state)) return false;
  pages_[*page].partner = state;
  pages_[state].partner = *page;
  return true;
}

void PagePool::DropSnapshot(Prefix prefix) {
  if (const std::optional<PageId> page = index_.LastPageOf(prefix)) DropSnapshotOf(*page);
}

void PagePool::DropSnapshotOf(PageId page) {
  const PageId snapshot = SnapshotOf(page);
  if (snapshot == kNoPage) return;
  Withdraw(snapshot);
  if (NumHolders(snapshot) > 0) return;
  RemoveFromCached(snapshot);
  Free(snapshot);
}

void PagePool::AddToCached(PageId page) {
  const PageId newest = pages_[sentinel()].older;
  pages_[page] = {
      .older = newest, .newer = sentinel(), .period = period_, .partner = pages_[page].partner};
  pages_[newest].newer = page;
  pages_[sentinel()].older = page;
  counts_.num_cached += WeightOf(page);
}

void PagePool::RemoveFromCached(PageId page) {
  const Page& entry = pages_[page];
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  counts_.num_cached -= WeightOf(page);
}

void PagePool::Free(PageId page) {
  if (IsState(page)) {
    free_states_.push_back(StateIdOf(page));
  } else {
    allocator_->Free(page);
  }
  counts_.num_free += WeightOf(page);
}

void PagePool::EvictPage(PageId page) {
  RemoveFromCached(page);
  Withdraw(page);
  Free(page);
  counts_.num_evictions += WeightOf(page);
}

void PagePool::Evict(int count) {
  for (; count > 0 && counts_.num_cached > 0; --count) EvictPage(oldest_cached());
}

void PagePool::Expire(int num_periods) {
  ++period_;
  while (counts_.num_cached > 0 && period_ - pages_[oldest_cached()].period > num_periods) Evict(1);
}

void PagePool::CheckInvariants() const {
  std::vector<int> num_listings(sentinel());
  int num_cached = 0;
  for (PageId page = oldest_cached(); page != sentinel(); page = pages_[page].newer) {
    ++num_listings[page];
    num_cached += WeightOf(page);
  }
  int num_shared = 0, num_in_use = 0;
  for (PageId page = 0; page < sentinel(); ++page) {
    const bool is_held = NumHolders(page) > 0;
    const bool is_cached = !is_held && IsPublished(page);
    KVRELAY_CHECK(num_listings[page] == (is_cached ? 1 : 0));
    const bool is_free = IsState(page) ? std::ranges::count(free_states_, StateIdOf(page)) == 1
                                       : allocator_->IsFree(page);
    KVRELAY_CHECK(is_free == (!is_held && !is_cached));
    const PageId partner = pages_[page].partner;
    KVRELAY_CHECK(partner == kNoPage || (pages_[partner].partner == page && IsPublished(page)));
    num_shared += IsShared(page) ? WeightOf(page) : 0;
    num_in_use += is_held ? WeightOf(page) : 0;
  }
  KVRELAY_CHECK(counts_.num_cached == num_cached);
  KVRELAY_CHECK(counts_.num_in_use == num_in_use);
  KVRELAY_CHECK(counts_.num_shared == num_shared);
  allocator_->CheckInvariants([this](PageId page) { return NumHolders(page) > 0; });
}

}  // namespace kvrelay
