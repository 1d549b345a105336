#include "common/kv/kv_manager.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <unordered_map>
#include <utility>

#include "common/base/check.h"
#include "common/base/units.h"

namespace kvrelay {

KvManager::KvManager(const KvManagerOptions& options, TaskQueue* tasks)
    : num_pages_(options.num_pages),
      page_size_(options.page_size),
      window_size_(options.window_size),
      pool_(options),
      idle_(tasks) {}

KvManager::~KvManager() { KVRELAY_CHECK(counts().num_in_use == 0); }

PageTable KvManager::MatchPages(std::span<const Token> tokens, CacheScope scope) {
  PageTable table(*this);
  table.published_prefix_ = pool_.index().Root(scope);
  int num_runs = 0;
  for (; std::ssize(tokens) >= page_size_; tokens = tokens.subspan(page_size_)) {
    const std::optional<PageId> hit =
        pool_.index().Find(table.published_prefix_, tokens.first(page_size_));
    if (!hit) break;
    num_runs += table.pages_.empty() || *hit != table.pages_.back() + 1;
    if (num_runs > allocator().max_matched_runs()) break;
    pool_.Retain(*hit);
    table.pages_.push_back(*hit);
    if (window_size_ > 0) table.window_.Share(kNoPage);
    table.num_tokens_ += page_size_;
    table.published_prefix_ = pool_.index().PrefixOf(*hit);
    ++table.num_published_pages_;
  }
  return table;
}

int KvManager::FirstWindowSlot(int num_slots, int first_kept_slot) const {
  return std::clamp(num_slots - window_size_, 0, first_kept_slot);
}

// The most of the `matched` pages after which a sequence can go on.
int KvManager::CountUsablePages(std::span<const PageId> matched, int first_kept_slot) const {
  int num_usable = 0;
  for (int end = 1, first_attached = 0; end <= std::ssize(matched); ++end) {
    if (pool_.AttachmentOf(matched[end - 1]) == kNoPage) {
      first_attached = end;
    } else if (is_hybrid() ||
               first_attached <= FirstWindowSlot(end * page_size_, first_kept_slot) / page_size_) {
      num_usable = end;
    }
  }
  return num_usable;
}

PageTable KvManager::WithAttachments(PageTable matched, int first_kept_slot) {
  if (pool_.shares().attachment() == 0) return matched;
  const int num_pages = CountUsablePages(matched.pages_, first_kept_slot);
  if (num_pages == 0) return NewTable();
  PageTable table = matched.Fork(num_pages * page_size_);
  table.num_published_pages_ = num_pages;
  table.published_prefix_ = pool_.index().PrefixOf(table.pages_.back());
  if (is_hybrid()) {
    table.state_.Share(pool_.AttachmentOf(table.pages_.back()), table.num_tokens());
    return table;
  }
  const int first = FirstWindowSlot(table.num_tokens(), first_kept_slot) / page_size_;
  table.window_.Truncate(first);
  for (int i = first; i < num_pages; ++i) table.window_.Share(pool_.AttachmentOf(table.pages_[i]));
  return table;
}

bool KvManager::CanStartFrom(const SessionKv& base, int num_slots, int first_kept_slot) const {
  if (is_hybrid()) return base.num_state_tokens() == num_slots;
  // A swap-in writes every window page.
  if (!base.table_) return window_size_ == 0 || first_kept_slot == 0;
  return base.table_->HoldsWindow(FirstWindowSlot(num_slots, first_kept_slot), num_slots);
}

ReusedKv KvManager::Reuse(std::span<const Token> tokens, Tenant tenant, Provenance& provenance,
                          SessionKv* base, int num_base_slots, int first_kept_slot) {
  tokens = tokens.first(provenance.NumMatchable(static_cast<int>(tokens.size())));
  PageTable matched = MatchPages(tokens, {tenant, provenance.has_long_factors});
  const int num_known = matched.num_tokens();
  matched = WithAttachments(std::move(matched), first_kept_slot);
  const int num_matched = matched.num_tokens();
  provenance.is_foreign = false;
  if (base == nullptr || num_matched >= num_base_slots ||
      !CanStartFrom(*base, num_base_slots, first_kept_slot)) {
    return {std::move(matched), {num_matched, num_matched}, num_known};
  }
  if (base->table_) {
    idle_.Touch(*base);
    provenance.is_foreign = base->is_foreign_;
    return {base->table_->Fork(num_base_slots), {num_base_slots, num_base_slots}};
  }
  // Without a swapped-out copy, the rest of the base is computed again.
  provenance.is_foreign = base->swapped_ != nullptr;
  return {std::move(matched), {num_matched, base->swapped_ ? num_base_slots : num_matched}};
}

void KvManager::SwapIn(const SessionKv& base, SlotRange slots, PageTable& table, uint64_t owner) {
  KVRELAY_CHECK(base.swapped_ != nullptr && slots.end <= table.num_tokens());
  ops_.emplace_back(SwapInOp{base.swapped_, slots, table.pages_, owner, table.state_.target(),
                             table.window_.pages_});
  if (is_hybrid()) table.state_.NoteWritten(slots.end);
}

std::shared_ptr<const SwappedKv> KvManager::QueueSwapOut(const PageTable& table, int num_slots) {
  KVRELAY_CHECK(table.HoldsWindow(0, num_slots));
  const auto copy = std::make_shared<HostKv>(table.state_.num_tokens());
  ops_.emplace_back(
      SwapOutOp{table.pages_, num_slots, copy, table.state_.current(), table.window_.pages_});
  return copy;
}

KvHandle KvManager::SwapOut(const PageTable& table, int num_slots) {
  return SessionKv::FromSwapped(QueueSwapOut(table, num_slots));
}

Grant KvManager::Edit(PageTable& table, const EditPlan& plan) {
  const Grant grant = table.PrepareToRearrange(plan.page_origins());
  if (grant != Grant::kOk) return grant;
  std::vector<PageId> old_pages = table.pages_, old_window_pages = table.window_.pages_;
  table.Rearrange(plan.page_origins(), plan.num_slots());
  ops_.emplace_back(EditOp{plan, std::move(old_pages), table.pages_, std::move(old_window_pages),
                           table.window_.pages_});
  return Grant::kOk;
}

int KvManager::NumPagesCopiedByFork(int num_tokens) const {
  const int64_t num_pages =
      allocator().can_grow_while_shared() ? 0 : CeilDiv(num_tokens, page_size_);
  return static_cast<int>(num_pages) + pool_.shares().state / PoolShares::kWholePage;
}

KvHandle KvManager::Keep(PageTable table, const Provenance& provenance) {
  const bool can_rebuild = provenance.CanRebuild(table.num_tokens());
  return idle_.Add(std::move(table), can_rebuild, provenance.is_foreign);
}

KvHandle KvManager::Fork(const SessionKv& kv, int num_slots, const Provenance& provenance) {
  KVRELAY_CHECK(!has_ops());  // a swap-out might still have to fill the copy that is cut here
  const bool can_rebuild = provenance.CanRebuild(num_slots);
  KvHandle fork = kv.table_ ? idle_.Add(kv.table_->Fork(num_slots), can_rebuild, kv.is_foreign_)
                            : SessionKv::FromSwapped(nullptr);
  if (can_rebuild || !kv.swapped_) return fork;
  fork->swapped_ = kv.swapped_->Shrink(num_slots);
  if (!fork->swapped_) fork->swapped_ = kv.swapped_;
  return fork;
}

bool KvManager::EvictSession() {
  SessionKv* const oldest = idle_.oldest();
  if (oldest == nullptr) return false;
  if (!oldest->may_be_dropped_ && !oldest->swapped_) {
    oldest->swapped_ = QueueSwapOut(*oldest->table_, oldest->table_->num_tokens());
  }
  idle_.TakePages(*oldest);
  return true;
}

int KvManager::CountReclaimablePages() const {
  return static_cast<int>(CeilDiv(idle_.CountSoleShares(pool_), PoolShares::kWholePage));
}

bool KvManager::CanFree(int64_t num_pages, std::span<const PageTable* const> victims) const {
  if (num_pages <= 0) return true;
  // The pool may also have part of a page available.
  int64_t num_shares = num_pages * PoolShares::kWholePage -
                       pool_.num_available_shares() % PoolShares::kWholePage -
                       idle_.CountSoleShares(pool_);
  std::unordered_map<PageId, int> num_holds;
  for (const PageTable* victim : victims) {
    if (num_shares <= 0) break;
    victim->ForEachHeld([&](PageId page) {
      if (++num_holds[page] + idle_.NumHolds(page) < pool_.NumHolders(page)) return;
      num_shares -= pool_.SharesOf(page);
    });
  }
  return num_shares <= 0;
}

void KvManager::TakeOps(std::vector<KvOp>& ops) {
  // Not a swap, with which each of the two vectors would have to grow in some later step.
  ops.clear();
  std::ranges::move(ops_, std::back_inserter(ops));
  ops_.clear();
}

}  // namespace kvrelay
