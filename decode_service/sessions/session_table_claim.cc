// SessionTable::Claim: the changes that one call makes to one session.
#include <memory>
#include <utility>
#include <variant>

#include "common/base/status.h"
#include "decode_service/sessions/session_table.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

// A tombstone must outlast the calls that were on their way when its record was erased.
constexpr double kTombstoneSeconds = 60;
// How long a fence stays on disk if the new owner is never heard of again.
constexpr double kFenceSeconds = 30 * 86400;

void MarkChanged(Session& session) {
  session.changed_unix_ms = NowUnixMillis();
  ++session.revision;
}

}  // namespace

SessionTable::Claim::~Claim() {
  if (table_ == nullptr) return;
  const std::lock_guard lock(table_->mutex_);
  const auto found = table_->entries_.find(session_->key());
  Entry& entry = found->second;
  entry.is_claimed = false;
  if (!entry.is_stored && !(session_->ownership.is_tombstone() && table_->fetch_)) {
    table_->Unindex(entry);
    table_->entries_.erase(found);
  }
  table_->released_.notify_all();
}

absl::StatusOr<SessionPtr> SessionTable::Claim::Commit(Session next) {
  MarkChanged(next);
  KVRELAY_ASSIGN_OR_RETURN(const ownership::Transition change,
                           Handle(ownership::Change(), std::move(next)));
  if (change.send != ownership::Send::kDone) return NoSuchSession(session_->id);
  return session_;
}

absl::Status SessionTable::Claim::Remove() { return Handle(ownership::Remove()).status(); }

absl::StatusOr<ownership::Transition> SessionTable::Claim::Handle(const ownership::Event& event,
                                                                  std::optional<Session> contents) {
  ownership::Transition transition = ownership::Step(state_, event);
  const Ownership& next = transition.next.ownership;
  if (transition.write == ownership::Write::kStore) {
    // A takeover has checked its own memory limit before it accepted the KV.
    const Arrival arrival = std::holds_alternative<ownership::Change>(event) ? Arrival::kOnRequest
                                                                             : Arrival::kFromDrain;
    KVRELAY_RETURN_IF_ERROR(Store(next, std::move(contents), arrival));
  } else if (transition.write == ownership::Write::kErase) {
    KVRELAY_RETURN_IF_ERROR(Erase(next));
  }
  state_ = transition.next;
  return transition;
}

absl::Status SessionTable::Claim::Store(const Ownership& next, std::optional<Session> contents,
                                        Arrival arrival) {
  if (!next.has_contents()) {
    contents =
        Session{.id = session_->id, .ttl_seconds = kFenceSeconds, .tenant = session_->tenant};
    MarkChanged(*contents);
  } else if (!contents) {
    contents = *session_;
  }
  contents->ownership = next;
  const SessionPtr stored = std::make_shared<Session>(*std::move(contents));
  KVRELAY_RETURN_IF_ERROR(table_->Store(stored, session_.get(), arrival));
  session_ = stored;
  return absl::OkStatus();
}

absl::Status SessionTable::Claim::Erase(const Ownership& next) {
  if (table_->dir_) KVRELAY_RETURN_IF_ERROR(table_->dir_->Remove(*session_));
  Session tombstone{.id = session_->id,
                    .ttl_seconds = kTombstoneSeconds,
                    .changed_unix_ms = NowUnixMillis(),
                    .tenant = session_->tenant,
                    .ownership = next};
  // Dropping the last reference may delete the KV's file, so `removed` must outlive the lock.
  const SessionPtr removed =
      std::exchange(session_, std::make_shared<Session>(std::move(tombstone)));
  const std::lock_guard lock(table_->mutex_);
  table_->memory_bytes_ -= table_->MemoryOf(*removed);
  table_->Put(session_, /*is_stored=*/false);
  return absl::OkStatus();
}

}  // namespace kvrelay
