#include "decode_service/sessions/session_table.h"

#include <algorithm>
#include <chrono>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/units.h"
#include "common/text/utf8.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxNameBytes = 128;
constexpr std::chrono::seconds kSweepPeriod(1);

// The wall clock, since a time-to-live runs on through a restart.
int64_t NowUnixMillis() {
  using std::chrono::system_clock;
  return std::chrono::floor<std::chrono::milliseconds>(system_clock::now().time_since_epoch())
      .count();
}

bool HasExpired(const Session& session) {
  return session.ttl_seconds > 0 &&
         static_cast<double>(NowUnixMillis() - session.changed_unix_ms) >=
             1e3 * session.ttl_seconds;
}

absl::Status CheckTtl(double seconds) {
  if (seconds >= 0 && seconds <= kMaxTtlSeconds) return absl::OkStatus();
  return InvalidArgument("ttl_seconds must be from 0 to ", kMaxTtlSeconds, ", not ", seconds);
}

absl::Status NoSuchSession(const std::string& id) {
  return Error(absl::StatusCode::kNotFound, "there is no session \"",
               ToValidUtf8(id.substr(0, kMaxNameBytes)),
               "\"; it was deleted, has expired or belongs to another worker");
}

}  // namespace

bool SessionTable::Entry::is_visible() const {
  return !is_hidden && (is_claimed || !HasExpired(*session));
}

SessionTable::SessionTable(const SessionOptions& options, StateDir* dir, int64_t token_bytes)
    : options_(options), dir_(dir), token_bytes_(token_bytes) {
  for (Session& session : dir ? dir->Load() : std::vector<Session>()) {
    Entry& entry = entries_[session.id];
    entry.session = std::make_shared<Session>(std::move(session));
  }
  if (dir) LogInfo("sessions in ", options.state_dir.string(), ": ", entries_.size());
  sweeper_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      RemoveExpired();
      std::unique_lock lock(mutex_);
      released_.wait_for(lock, stop, kSweepPeriod, [] { return false; });
    }
  });
}

void SessionTable::RemoveExpired() {
  std::vector<Claim> claims;
  {
    const std::lock_guard lock(mutex_);
    for (auto& [id, entry] : entries_) {
      if (entry.is_claimed || !HasExpired(*entry.session)) continue;
      entry.is_claimed = entry.is_hidden = true;
      claims.push_back({*this, entry.session});
    }
  }
  for (Claim& claim : claims) {
    if (const absl::Status status = claim.Remove(); !status.ok()) LogDebug(status.message());
  }
}

int64_t SessionTable::MemoryOf(const Session& session) const {
  return dir_ || session.snapshot->can_be_rebuilt() ? 0 : session.snapshot->size() * token_bytes_;
}

absl::Status SessionTable::CheckMemory(int64_t size_bytes) const {
  if (size_bytes > 0 && memory_bytes_ + size_bytes > options_.memory_bytes) {
    return Error(absl::StatusCode::kResourceExhausted, "edited and imported sessions would hold ",
                 FormatBytes(memory_bytes_ + size_bytes), " of KV, and --session-memory is ",
                 FormatBytes(options_.memory_bytes), "; delete some, raise it, or use --state-dir");
  }
  return absl::OkStatus();
}

absl::Status SessionTable::CheckRoom(int64_t num_tokens, const Session* replaced) const {
  if (dir_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return CheckMemory(num_tokens * token_bytes_ - (replaced ? MemoryOf(*replaced) : 0));
}

absl::Status SessionTable::CheckName(const std::string& name) const {
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7F; };
  if (name.size() > kMaxNameBytes || std::ranges::any_of(name, is_control)) {
    return InvalidArgument("a session's name must be at most ", kMaxNameBytes,
                           " bytes, without control characters");
  }
  int num_sessions = 0;
  for (const auto& [id, entry] : entries_) {
    const bool is_gone = HasExpired(*entry.session) && !entry.is_visible();
    num_sessions += is_gone ? 0 : 1;
    if (name.empty() || entry.session->name != name || is_gone) continue;
    return Error(absl::StatusCode::kAlreadyExists, "there is a session named \"", name,
                 "\" already");
  }
  if (num_sessions < options_.max_sessions) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the worker already has ", num_sessions,
               " sessions (--max-sessions); delete some, or give them a time-to-live");
}

absl::Status SessionTable::CheckNew(const std::string& name, double ttl_seconds) const {
  KVRELAY_RETURN_IF_ERROR(CheckTtl(ttl_seconds));
  const std::lock_guard lock(mutex_);
  return CheckName(name);
}

// Makes `next` the state of its entry, which the caller has claimed.
absl::Status SessionTable::Store(const SessionPtr& next, const Session* previous) {
  KVRELAY_RETURN_IF_ERROR(CheckTtl(next->ttl_seconds));
  // With a directory no memory is taken, so nothing fails after the save.
  if (dir_) KVRELAY_RETURN_IF_ERROR(dir_->Save(*next, previous));
  const std::lock_guard lock(mutex_);
  const int64_t growth = MemoryOf(*next) - (previous ? MemoryOf(*previous) : 0);
  KVRELAY_RETURN_IF_ERROR(CheckMemory(growth));
  memory_bytes_ += growth;
  Entry& entry = entries_.at(next->id);
  entry.session = next;
  entry.is_hidden = false;
  return absl::OkStatus();
}

absl::StatusOr<SessionPtr> SessionTable::Add(Session session) {
  session.id = RandomId() + RandomId();
  session.created_unix_ms = session.changed_unix_ms = NowUnixMillis();
  const SessionPtr added = std::make_shared<Session>(std::move(session));
  {
    const std::lock_guard lock(mutex_);
    KVRELAY_RETURN_IF_ERROR(CheckName(added->name));
    entries_[added->id] = {added, /*is_claimed=*/true, /*is_hidden=*/true};
  }
  const Claim claim(*this, added);
  if (const absl::Status status = Store(added, nullptr); !status.ok()) {
    const std::lock_guard lock(mutex_);
    entries_.erase(added->id);
    return status;
  }
  return added;
}

absl::StatusOr<SessionPtr> SessionTable::Find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || !found->second.is_visible()) return NoSuchSession(id);
  return found->second.session;
}

std::vector<SessionPtr> SessionTable::List() const {
  std::vector<SessionPtr> sessions;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    if (entry.is_visible()) sessions.push_back(entry.session);
  }
  std::ranges::stable_sort(sessions, {}, [](const SessionPtr& s) { return s->created_unix_ms; });
  return sessions;
}

absl::StatusOr<SessionTable::Claim> SessionTable::Acquire(const std::string& id,
                                                          const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  Entry* entry = nullptr;
  const bool is_settled = released_.wait_for(lock, cancel, options_.patience, [&] {
    const auto found = entries_.find(id);
    entry = found != entries_.end() && found->second.is_visible() ? &found->second : nullptr;
    return entry == nullptr || !entry->is_claimed;
  });
  if (cancel.stop_requested()) return absl::CancelledError("the caller cancelled");
  if (entry == nullptr) return NoSuchSession(id);
  if (!is_settled) {
    return Error(absl::StatusCode::kAborted, "session ", id,
                 " has been busy with another call for ", ToSeconds(options_.patience),
                 " s; try again, or fork it");
  }
  entry->is_claimed = true;
  return Claim(*this, entry->session);
}

SessionTable::Claim::~Claim() {
  if (table_ == nullptr) return;
  const std::lock_guard lock(table_->mutex_);
  const auto found = table_->entries_.find(session_->id);
  if (found != table_->entries_.end()) found->second.is_claimed = false;
  table_->released_.notify_all();
}

absl::StatusOr<SessionPtr> SessionTable::Claim::Commit(Session next) {
  next.changed_unix_ms = NowUnixMillis();
  const SessionPtr committed = std::make_shared<Session>(std::move(next));
  KVRELAY_RETURN_IF_ERROR(table_->Store(committed, session_.get()));
  return session_ = committed;
}

absl::Status SessionTable::Claim::Remove() {
  if (table_->dir_) KVRELAY_RETURN_IF_ERROR(table_->dir_->Remove(*session_));
  const std::lock_guard lock(table_->mutex_);
  table_->memory_bytes_ -= table_->MemoryOf(*session_);
  table_->entries_.erase(session_->id);
  return absl::OkStatus();
}

}  // namespace kvrelay
