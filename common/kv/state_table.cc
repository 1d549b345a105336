#include "common/kv/state_table.h"

#include <algorithm>

#include "common/base/check.h"
#include "common/base/units.h"
#include "common/kv/page_pool.h"

namespace kvrelay {

static_assert(kNoState == kNoPage);

// `other` gets what this table held, and releases it.
StateTable& StateTable::operator=(StateTable&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(current_, other.current_);
  std::swap(next_, other.next_);
  std::swap(num_tokens_, other.num_tokens_);
  std::swap(last_snapshot_, other.last_snapshot_);
  std::swap(rolling_, other.rolling_);
  pending_.swap(other.pending_);
  drafts_.swap(other.drafts_);
  return *this;
}

StateTable::~StateTable() {
  ForEachHeld([this](PageId state) { pool_->Release(state); });
}

StateId StateTable::current() const { return pool_->StoreIdOf(current_); }
StateId StateTable::target() const { return pool_->StoreIdOf(next_ == kNoPage ? current_ : next_); }

void StateTable::ForEachHeld(absl::FunctionRef<void(PageId)> visit) const {
  for (const PageId state : {current_, next_}) {
    if (state != kNoPage) visit(state);
  }
  for (const Pending& snapshot : pending_) visit(snapshot.state);
  for (const PageId state : drafts_) {
    if (state != kNoPage) visit(state);
  }
}

void StateTable::Share(PageId state, int num_tokens) {
  pool_->Retain(current_ = state);
  num_tokens_ = num_tokens;
  if (pool_->IsPublished(state)) last_snapshot_ = num_tokens;
}

StateTable StateTable::Fork(int num_tokens) const {
  StateTable fork(*pool_);
  if (current_ != kNoPage && num_tokens_ <= num_tokens) fork.Share(current_, num_tokens_);
  fork.last_snapshot_ = std::min(last_snapshot_, num_tokens);
  for (const Pending& snapshot : pending_) {
    if (snapshot.num_tokens <= num_tokens)
      pool_->Retain(fork.pending_.emplace_back(snapshot).state);
  }
  return fork;
}

int StateTable::SharesToReserve() const {
  const bool has_target = next_ != kNoPage || (current_ != kNoPage && !pool_->IsShared(current_) &&
                                               !pool_->IsPublished(current_));
  return has_target ? 0 : pool_->shares().state;
}

bool StateTable::Reserve() {
  return SharesToReserve() == 0 || (next_ = pool_->AllocateAttachment()) != kNoPage;
}

bool StateTable::CanWithdraw() const {
  return SharesToReserve() > 0 && current_ != kNoPage && !pool_->IsShared(current_);
}

void StateTable::Withdraw() { pool_->Withdraw(current_); }

bool StateTable::ReserveDrafts(int count) {
  if (pool_->shares().state == 0) return true;
  while (std::ssize(drafts_) < count) {
    if (drafts_.emplace_back(pool_->AllocateAttachment()) != kNoPage) continue;
    ReleaseDrafts();
    return false;
  }
  return true;
}

void StateTable::ReleaseDrafts() {
  for (const PageId state : drafts_) {
    if (state != kNoPage) pool_->Release(state);
  }
  drafts_.clear();
}

SnapshotKind StateTable::WantedAt(int num_tokens, SnapshotPolicy policy) const {
  return num_tokens > last_snapshot_ ? policy(num_tokens) : SnapshotKind::kNone;
}

void StateTable::PlanPass(int num_tokens, int page_size, SnapshotPolicy policy) {
  KVRELAY_CHECK(SharesToReserve() == 0);
  runs_.clear();
  num_planned_drafts_ = 0;
  StateRun run{.from = current()};
  const auto end_run = [&](int end_row, StateId to) {
    runs_.push_back({run.first_row, end_row - run.first_row, run.from, to});
    run = {.first_row = end_row, .from = to};
  };
  const int first = static_cast<int>(CeilDiv(num_tokens_, page_size)) * page_size;
  for (int end = first; end <= num_tokens_ + num_tokens; end += page_size) {
    const SnapshotKind kind = WantedAt(end, policy);
    const PageId state = kind == SnapshotKind::kNone ? kNoPage : pool_->AllocateAttachment();
    if (state == kNoPage) continue;
    pending_.push_back({state, last_snapshot_ = end, kind});
    end_run(end - num_tokens_, pool_->StoreIdOf(state));
  }
  end_run(num_tokens, target());
}

void StateTable::PlanDraft(int parent) {
  const int row = runs_.back().first_row + runs_.back().num_rows;
  runs_.push_back({row, 1, parent < 0 ? target() : pool_->StoreIdOf(drafts_[parent]),
                   pool_->StoreIdOf(drafts_[num_planned_drafts_++])});
}

void StateTable::NoteWritten(int num_tokens) {
  num_tokens_ = num_tokens;
  if (next_ == kNoPage) return;
  if (current_ != kNoPage) pool_->Release(current_);
  current_ = std::exchange(next_, kNoPage);
}

void StateTable::AcceptDraft(int index, SnapshotPolicy policy) {
  const PageId before = std::exchange(current_, std::exchange(drafts_[index], kNoPage));
  if (const SnapshotKind kind = WantedAt(num_tokens_, policy); kind != SnapshotKind::kNone) {
    pending_.push_back({before, last_snapshot_ = num_tokens_, kind});
  } else {
    pool_->Release(before);
  }
  ++num_tokens_;
}

void StateTable::ExpectSnapshot(int num_tokens) {
  const PageId state = std::exchange(next_ == kNoPage ? current_ : next_, kNoPage);
  pending_.push_back({state, num_tokens, SnapshotKind::kLasting});
}

std::map<int, StateId> StateTable::ListSnapshots() const {
  std::map<int, StateId> snapshots;
  for (const Pending& each : pending_) snapshots[each.num_tokens] = pool_->StoreIdOf(each.state);
  return snapshots;
}

void StateTable::Publish(int num_tokens, std::optional<Prefix> prefix) {
  while (!pending_.empty() && pending_.front().num_tokens <= num_tokens) {
    const Pending snapshot = pending_.front();
    pending_.erase(pending_.begin());
    const bool is_published =
        prefix && snapshot.num_tokens == num_tokens && pool_->Attach(*prefix, snapshot.state);
    pool_->Release(snapshot.state);
    if (is_published && snapshot.kind == SnapshotKind::kRolling) {
      pool_->Detach(std::exchange(rolling_, *prefix));
    }
  }
}

}  // namespace kvrelay
