#include "common/kv/session_kv.h"

#include <algorithm>

#include "common/kv/page_pool.h"

namespace kvrelay {

KvHandle SessionKv::FromSwapped(std::shared_ptr<const SwappedKv> swapped) {
  KvHandle kv = std::make_shared<SessionKv>();
  kv->swapped_ = std::move(swapped);
  return kv;
}

KvLocation SessionKv::Locate() const {
  if (!table_) return {.is_swapped = swapped_ != nullptr};
  return {.is_in_pool = true,
          .is_swapped = swapped_ != nullptr,
          .is_foreign = is_foreign_,
          .pages = {table_->pages().begin(), table_->pages().end()},
          .shared_pages = table_->SharedPages()};
}

KvHandle IdleSessions::Add(PageTable table, bool can_rebuild, bool is_foreign) {
  KvHandle kv(new SessionKv,
              [this](SessionKv* unused) { Abandon(std::unique_ptr<SessionKv>(unused)); });
  for (const PageId page : table.pages()) ++num_holds_[page];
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
  for (const PageId page : kv.table_->pages()) {
    if (--num_holds_[page] == 0) num_holds_.erase(page);
  }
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

int IdleSessions::CountSoleHolds(const PagePool& pool) const {
  return std::ranges::count_if(
      num_holds_, [&](const auto& holds) { return pool.NumHolders(holds.first) == holds.second; });
}

}  // namespace kvrelay
