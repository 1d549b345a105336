#include "common/kv/session_kv.h"

#include "common/kv/page_pool.h"

namespace kvrelay {

KvHandle SessionKv::FromSwapped(std::shared_ptr<const SwappedKv> swapped) {
  KvHandle kv = std::make_shared<SessionKv>();
  kv->swapped_ = std::move(swapped);
  return kv;
}

KvLocation SessionKv::Locate() const {
  if (!table_) return {.is_swapped = swapped_ != nullptr};
  std::vector window_pages(table_->window().pages().begin(), table_->window().pages().end());
  std::erase(window_pages, kNoPage);
  return {.is_in_pool = true,
          .is_swapped = swapped_ != nullptr,
          .is_foreign = is_foreign_,
          .pages = {table_->pages().begin(), table_->pages().end()},
          .shared_pages = table_->SharedPages(),
          .state = table_->state().current(),
          .window_pages = std::move(window_pages)};
}

int SessionKv::num_state_tokens() const {
  if (table_) return table_->state().num_tokens();
  return swapped_ ? swapped_->num_state_tokens() : 0;
}

KvHandle IdleSessions::Add(PageTable table, bool can_rebuild, bool is_foreign) {
  KvHandle kv(new SessionKv,
              [this](SessionKv* unused) { Abandon(std::unique_ptr<SessionKv>(unused)); });
  table.ForEachHeld([this](PageId page) { ++num_holds_[page]; });
  kv->table_ = std::move(table);
  kv->may_be_dropped_ = can_rebuild;
  kv->is_foreign_ = is_foreign;
  kv->lru_entry_ = lru_.insert(lru_.end(), kv.get());
  return kv;
}

// Runs on whichever thread drops the last handle, but only the engine thread may touch the pool.
void IdleSessions::Abandon(std::unique_ptr<SessionKv> kv) {
  if (tasks_ == nullptr) return TakePages(*kv);
  kv->may_be_dropped_ = true;
  tasks_->Post([this, kv = std::move(kv)] { TakePages(*kv); });
}

void IdleSessions::TakePages(SessionKv& kv) {
  if (!kv.table_) return;
  kv.table_->ForEachHeld([this](PageId page) {
    if (--num_holds_[page] == 0) num_holds_.erase(page);
  });
  kv.table_.reset();
  ListOf(kv).erase(kv.lru_entry_);
}

void IdleSessions::Demote(SessionKv& kv) {
  if (kv.table_) demoted_.splice(demoted_.end(), ListOf(kv), kv.lru_entry_);
  kv.is_demoted_ = true;
}

SessionKv* IdleSessions::oldest() const {
  if (!demoted_.empty()) return demoted_.front();
  return lru_.empty() ? nullptr : lru_.front();
}

int IdleSessions::NumHolds(PageId page) const {
  const auto holds = num_holds_.find(page);
  return holds == num_holds_.end() ? 0 : holds->second;
}

int64_t IdleSessions::CountSoleShares(const PagePool& pool) const {
  int64_t num_shares = 0;
  for (const auto& [page, count] : num_holds_) {
    if (pool.NumHolders(page) == count) num_shares += pool.SharesOf(page);
  }
  return num_shares;
}

}  // namespace kvrelay
