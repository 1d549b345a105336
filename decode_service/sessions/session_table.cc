#include "decode_service/sessions/session_table.h"

#include <algorithm>
#include <chrono>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/random.h"
#include "common/base/refusals.h"
#include "common/base/units.h"
#include "common/base/utf8.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxNameBytes = 128;
constexpr std::chrono::seconds kSweepPeriod(1);
// Stored responses hold on to at most a quarter of the pool. Held pages outlast cached ones, so
// without a bound old responses would leave no room for the prefix cache.
constexpr int kResponsePoolDivisor = 4;

bool HasExpired(const Session& session) {
  return session.ttl_seconds > 0 &&
         static_cast<double>(NowUnixMillis() - session.changed_unix_ms) >=
             1e3 * session.ttl_seconds;
}

absl::Status CheckTtl(double seconds) {
  if (seconds >= 0 && seconds <= kMaxTtlSeconds) return absl::OkStatus();
  return InvalidArgument("ttl_seconds must be from 0 to ", kMaxTtlSeconds, ", not ", seconds);
}

// A claim keeps a session alive.
bool IsLive(const SessionTable::Entry& entry) {
  return entry.is_claimed || !HasExpired(*entry.session);
}

}  // namespace

absl::Status NoSuchSession(const std::string& id) {
  return Error(absl::StatusCode::kNotFound, "there is no session \"",
               ToValidUtf8(id.substr(0, kMaxNameBytes)),
               "\"; it was deleted, has expired or is on a worker that is not among --peers");
}

absl::Status NameTaken(const std::string& name) {
  return Error(absl::StatusCode::kAlreadyExists, "there is a session named \"", name, "\" already");
}

SessionTable::SessionTable(const SessionOptions& options, StateDir* dir,
                           std::vector<Session> stored, int64_t token_bytes, int64_t pool_tokens,
                           int64_t state_bytes)
    : options_(options),
      dir_(dir),
      token_bytes_(token_bytes),
      state_bytes_(state_bytes),
      responses_(options.responses, pool_tokens / kResponsePoolDivisor) {
  for (Session& session : stored) {
    // Nobody sees an unreadable response in a list, so nobody would delete it.
    if (session.is_response() && session.state() == OwnershipState::kUnreadable) {
      session.ttl_seconds = options.responses.ttl_seconds;
      session.changed_unix_ms = NowUnixMillis();
    }
    Put(std::make_shared<Session>(std::move(session)), /*is_stored=*/true);
  }
  if (dir) LogInfo("sessions in ", dir->folder().path().string(), ": ", names_.size());
  sweeper_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); Pause(kSweepPeriod, stop)) {
      RemoveExpired();
      TrimResponses();  // Peers may have brought more.
    }
  });
}

void SessionTable::set_fetch(Fetch fetch) {
  const std::lock_guard lock(mutex_);
  fetch_ = std::move(fetch);
}

void SessionTable::RemoveExpired() {
  std::vector<SessionKey> expired;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_,
                  [](const auto& item) { return !IsLive(item.second) && !item.second.is_stored; });
    for (const auto& [key, entry] : entries_) {
      if (!IsLive(entry)) expired.push_back(key);
    }
  }
  for (const SessionKey& key : expired) {
    std::unique_lock lock(mutex_);
    if (!IsOverdue(key)) continue;  // A call has claimed it meanwhile.
    const absl::Status status = Expire(lock, key).status();
    if (!status.ok()) LogWarning("session ", key.id, " has expired: ", status.message());
  }
}

bool SessionTable::IsOverdue(const SessionKey& key) const {
  const auto found = entries_.find(key);
  return found != entries_.end() && found->second.is_stored && !IsLive(found->second);
}

absl::StatusOr<SessionTable::Claim> SessionTable::Expire(std::unique_lock<std::mutex>& lock,
                                                         const SessionKey& key) {
  entries_.at(key).is_stored = false;  // Nobody must find it while it is being removed.
  Claim claim = ClaimNow(key);
  lock.unlock();
  KVRELAY_RETURN_IF_ERROR(claim.Remove());
  return claim;
}

void SessionTable::Unindex(const Entry& entry) {
  if (!entry.session) return;
  const Session& session = *entry.session;
  if (session.is_response()) return responses_.Remove(session);
  names_.erase({session.tenant, session.name, session.id});
  creation_keys_.erase({session.tenant, session.creation_key, session.id});
}

void SessionTable::Put(SessionPtr session, bool is_stored) {
  Entry& entry = entries_[session->key()];
  Unindex(entry);
  if (session->has_name() && !session->is_response()) {
    names_.emplace(session->tenant, session->name, session->id);
    if (!session->creation_key.empty())
      creation_keys_.emplace(session->tenant, session->creation_key, session->id);
  } else if (session->has_name() && session->state() != OwnershipState::kArriving) {
    responses_.Add(*session);
  }
  entry.session = std::move(session);
  entry.is_stored = is_stored;
}

int64_t SessionTable::MemoryOf(const Session& session) const {
  return dir_ || session.snapshot->can_be_rebuilt() ? 0 : KvBytes(session.snapshot->size());
}

absl::Status SessionTable::CheckMemory(int64_t size_bytes, Arrival arrival) const {
  const int64_t allowance = arrival == Arrival::kFromDrain ? options_.memory_bytes : 0;
  if (size_bytes > 0 && memory_bytes_ + size_bytes - allowance > options_.memory_bytes) {
    return Error(absl::StatusCode::kResourceExhausted, "edited and imported sessions would hold ",
                 FormatBytes(memory_bytes_ + size_bytes), " of KV, and --session-memory is ",
                 FormatBytes(options_.memory_bytes),
                 "; delete some, raise it, or give the worker a --state-dir");
  }
  return absl::OkStatus();
}

absl::Status SessionTable::CheckRoom(int64_t num_tokens, const Session* replaced,
                                     Arrival arrival) const {
  if (dir_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return CheckMemory(KvBytes(num_tokens) - (replaced ? MemoryOf(*replaced) : 0), arrival);
}

absl::Status SessionTable::CheckName(const Session& session) const {
  const std::string& name = session.name;
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7F; };
  if (name.size() > kMaxNameBytes || std::ranges::any_of(name, is_control)) {
    return InvalidArgument("a session's name must be at most ", kMaxNameBytes,
                           " bytes, without control characters");
  }
  const auto is_live = [this](const auto& item) {
    return IsLive(entries_.at({std::get<2>(item), std::get<0>(item)}));
  };
  if (!name.empty() &&
      std::any_of(names_.lower_bound({session.tenant, name, ""}),
                  names_.lower_bound({session.tenant, name + '\0', ""}), is_live)) {
    return NameTaken(name);
  }
  if (std::ssize(names_) < options_.max_sessions ||
      std::ranges::count_if(names_, is_live) < options_.max_sessions)
    return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the worker already has ",
               options_.max_sessions,
               " sessions (--max-sessions); delete some, or give them a time-to-live");
}

absl::Status SessionTable::CheckNew(const Session& session) const {
  KVRELAY_RETURN_IF_ERROR(CheckTtl(session.ttl_seconds));
  const std::lock_guard lock(mutex_);
  return CheckName(session);
}

// Makes `next` the state of its entry, which the caller has claimed.
absl::Status SessionTable::Store(const SessionPtr& next, const Session* previous, Arrival arrival) {
  KVRELAY_RETURN_IF_ERROR(CheckTtl(next->ttl_seconds));
  // With a state directory the memory check cannot fail, so a save never has to be undone.
  if (dir_) KVRELAY_RETURN_IF_ERROR(dir_->Save(*next, previous));
  const std::lock_guard lock(mutex_);
  const int64_t growth = MemoryOf(*next) - (previous ? MemoryOf(*previous) : 0);
  KVRELAY_RETURN_IF_ERROR(CheckMemory(growth, arrival));
  memory_bytes_ += growth;
  Put(next, /*is_stored=*/true);
  released_.notify_all();
  return absl::OkStatus();
}

absl::StatusOr<SessionPtr> SessionTable::Add(Session session) {
  session.id = RandomId() + RandomId();
  session.created_unix_ms = session.changed_unix_ms = NowUnixMillis();
  session.revision = 0;
  session.ownership = {OwnershipState::kOwned};
  const SessionPtr added = std::make_shared<Session>(std::move(session));
  std::unique_lock lock(mutex_);
  KVRELAY_RETURN_IF_ERROR(CheckName(*added));
  Put(added, /*is_stored=*/false);  // This reserves the name.
  const Claim claim = ClaimNow(added->key());
  lock.unlock();
  KVRELAY_RETURN_IF_ERROR(Store(added, nullptr, Arrival::kOnRequest));
  return added;
}

SessionPtr SessionTable::FindOwned(const SessionKey& key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  const Entry& entry = found->second;
  return entry.is_stored && entry.session->state() == OwnershipState::kOwned && IsLive(entry)
             ? entry.session
             : nullptr;
}

absl::Status SessionTable::Await(std::unique_lock<std::mutex>& lock, const SessionKey& key,
                                 bool only_reads, const std::stop_token& cancel) {
  const bool may_go_on = released_.wait_for(lock, cancel, options_.claim_timeout, [&] {
    const auto found = entries_.find(key);
    return found == entries_.end() || !found->second.is_claimed || (only_reads && FindOwned(key));
  });
  if (cancel.stop_requested()) return CallerCancelled();
  if (may_go_on) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "session ", key.id,
               " has been busy with another call for ", ToSeconds(options_.claim_timeout),
               " s; try again, or fork it");
}

SessionTable::Claim SessionTable::ClaimNow(const SessionKey& key) {
  Entry& entry = entries_[key];
  if (!entry.session)
    entry.session = std::make_shared<Session>(
        Session{.id = key.id, .tenant = key.tenant, .ownership = {OwnershipState::kUnknown}});
  entry.is_claimed = true;
  return {*this, entry.session};
}

absl::StatusOr<SessionTable::Claim> SessionTable::AcquireLocal(const SessionKey& key,
                                                               const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  KVRELAY_RETURN_IF_ERROR(Await(lock, key, /*only_reads=*/false, cancel));
  if (IsOverdue(key)) return Expire(lock, key);
  return ClaimNow(key);
}

std::optional<SessionTable::Claim> SessionTable::TryAcquireLocal(const SessionKey& key) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if ((found != entries_.end() && found->second.is_claimed) || IsOverdue(key)) return std::nullopt;
  return ClaimNow(key);
}

absl::StatusOr<SessionTable::Claim> SessionTable::Acquire(const SessionKey& key,
                                                          const std::stop_token& cancel,
                                                          SessionKind kind) {
  if (key.kind() != kind) return NoSuchSession(key.id);
  KVRELAY_ASSIGN_OR_RETURN(Claim claim, AcquireLocal(key, cancel));
  KVRELAY_ASSIGN_OR_RETURN(const ownership::Transition use, claim.Handle(ownership::Use()));
  if (use.send == ownership::Send::kDone) return claim;
  if (use.send == ownership::Send::kNotFound) return NoSuchSession(key.id);
  std::unique_lock lock(mutex_);
  const Fetch fetch = fetch_;
  lock.unlock();
  if (!fetch) {
    KVRELAY_RETURN_IF_ERROR(claim.session().problem);
    if (dir_) KVRELAY_RETURN_IF_ERROR(dir_->folder().CheckNotLeftBehind(key, ""));
    return NoSuchSession(key.id);
  }
  KVRELAY_RETURN_IF_ERROR(fetch(claim, cancel));
  return claim;
}

absl::StatusOr<SessionPtr> SessionTable::Find(const SessionKey& key, const std::stop_token& cancel,
                                              SessionKind kind) {
  if (key.kind() != kind) return NoSuchSession(key.id);
  {
    std::unique_lock lock(mutex_);
    KVRELAY_RETURN_IF_ERROR(Await(lock, key, /*only_reads=*/true, cancel));
    if (SessionPtr owned = FindOwned(key)) return owned;
  }
  KVRELAY_ASSIGN_OR_RETURN(const Claim claim, Acquire(key, cancel, kind));
  return claim.session_;
}

std::vector<SessionPtr> SessionTable::List(Tenant tenant, const std::string& name) const {
  std::vector<SessionPtr> sessions;
  const std::lock_guard lock(mutex_);
  for (auto item = names_.lower_bound({tenant, name, ""}); item != names_.end(); ++item) {
    const auto& [its_tenant, its_name, id] = *item;
    if (its_tenant != tenant || (!name.empty() && its_name != name)) break;
    const Entry& entry = entries_.at({id, tenant});
    if (entry.is_stored && IsLive(entry)) sessions.push_back(entry.session);
  }
  std::ranges::stable_sort(sessions, {}, [](const SessionPtr& s) { return s->created_unix_ms; });
  return sessions;
}

std::map<int, std::string> SessionTable::ListMade(Tenant tenant,
                                                  const std::string& creation_key) const {
  std::map<int, std::string> made;
  const std::lock_guard lock(mutex_);
  const auto end = creation_keys_.lower_bound({tenant, creation_key + '\0', ""});
  for (auto item = creation_keys_.lower_bound({tenant, creation_key, ""}); item != end; ++item) {
    const Entry& entry = entries_.at({std::get<2>(*item), tenant});
    if (entry.is_stored && IsLive(entry)) made[entry.session->creation_index] = entry.session->id;
  }
  return made;
}

std::optional<SessionTable::Entry> SessionTable::Inspect(const SessionKey& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return std::nullopt;
  return found->second;
}

std::vector<SessionTable::Entry> SessionTable::InspectAll(OwnershipState state,
                                                          SessionKind kind) const {
  std::vector<Entry> found;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (entry.is_stored && entry.session->state() == state && key.kind() == kind)
      found.push_back(entry);
  }
  return found;
}

int64_t SessionTable::Count(OwnershipState state) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::count_if(entries_, [state](const auto& item) {
    return item.second.is_stored && item.second.session->state() == state &&
           item.first.kind() == SessionKind::kUser;
  });
}

}  // namespace kvrelay
