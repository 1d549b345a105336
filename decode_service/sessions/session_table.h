#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "decode_service/sessions/session.h"

namespace kvrelay {

class StateDir;

absl::Status NoSuchSession(const std::string& id);
absl::Status NameTaken(const std::string& name);

// Why a session comes to a worker. One from a draining peer may have nowhere else to go, so the
// worker takes it past --max-sessions, and up to twice --session-memory.
enum class Arrival { kOnRequest, kFromDrain };

// Which sessions there are, who is changing each, and until when it lives. A change is on disk, if
// there is a state directory, before anyone can see it. Thread-safe.
class SessionTable {
 public:
  // The sole right to change one session. Unless it commits, the session stays as it was.
  class Claim {
   public:
    Claim(Claim&& other) noexcept
        : table_(std::exchange(other.table_, nullptr)), session_(std::move(other.session_)) {}
    ~Claim();

    const Session& session() const { return *session_; }
    absl::StatusOr<SessionPtr> Commit(Session next);
    // The same for a takeover: it keeps the time of its last change, and may use the memory that
    // is allowed for kFromDrain.
    absl::StatusOr<SessionPtr> Replace(Session next);
    absl::Status Remove();

   private:
    friend class SessionTable;
    Claim(SessionTable& table, SessionPtr session) : table_(&table), session_(std::move(session)) {}
    absl::StatusOr<SessionPtr> Store(Session next, Arrival arrival);

    SessionTable* table_;
    SessionPtr session_;
  };

  // Makes the claimed session, which this worker does not own, its own.
  using Fetch = std::function<absl::Status(Claim&, const std::stop_token& cancel)>;

  // `dir` may be null, and otherwise holds `stored`. A token's KV takes `token_bytes`.
  SessionTable(const SessionOptions& options, StateDir* dir, std::vector<Session> stored,
               int64_t token_bytes);

  // Find() and Acquire() then look for a session elsewhere, and a removal leaves a note for a
  // while, so that a peer that is looking can tell it from a move.
  void set_fetch(Fetch fetch);

  // Gives the session its id and its times.
  absl::StatusOr<SessionPtr> Add(Session session);
  // Whether Add() would take this name and time-to-live now.
  absl::Status CheckNew(const Session& session) const;
  // Whether there is memory now for this many more tokens that cannot be rebuilt, without
  // `replaced`.
  absl::Status CheckRoom(int64_t num_tokens, const Session* replaced,
                         Arrival arrival = Arrival::kOnRequest) const;

  // As its last change left it.
  absl::StatusOr<SessionPtr> Find(const SessionKey& key, const std::stop_token& cancel = {});
  // The tenant's that are here, arriving or unreadable, oldest first. With a name, only those that
  // have it.
  std::vector<SessionPtr> List(Tenant tenant = kNoTenant, const std::string& name = "") const;
  // The ids of the sessions that are here or arriving with this creation key, by creation index.
  std::map<int, std::string> ListMade(Tenant tenant, const std::string& creation_key) const;

  // Waits for the present claim, if there is one.
  absl::StatusOr<Claim> Acquire(const SessionKey& key, const std::stop_token& cancel);
  // The same whatever its standing, and without looking elsewhere.
  absl::StatusOr<Claim> AcquireHere(const SessionKey& key, const std::stop_token& cancel);
  // The same without waiting. Nothing if the session is claimed or has expired.
  std::optional<Claim> TryAcquireHere(const SessionKey& key);

  struct Entry {
    SessionPtr session;
    bool is_claimed = false;
    bool is_stored = false;  // not while it is first being saved, nor if it is a passing note
  };

  // Whatever its standing.
  std::optional<Entry> Inspect(const SessionKey& key) const;
  // Those that are stored with this standing.
  std::vector<Entry> InspectAll(Standing standing) const;
  int64_t Count(Standing standing) const;

 private:
  int64_t MemoryOf(const Session& session) const;
  // These need the lock.
  absl::Status CheckName(const Session& session) const;
  absl::Status CheckMemory(int64_t size_bytes, Arrival arrival) const;
  void Put(SessionPtr session, bool is_stored);
  void Unindex(const Entry& entry);
  SessionPtr FindOwned(const SessionKey& key) const;
  // Returns when the session is not claimed or, if that `is_enough`, when it is owned.
  absl::Status Await(std::unique_lock<std::mutex>& lock, const SessionKey& key, bool is_enough,
                     const std::stop_token& cancel);
  Claim ClaimNow(const SessionKey& key);
  // Whether the session has expired, is not claimed, and is still to be removed.
  bool IsOverdue(const SessionKey& key) const;
  // Unlocks, and removes a session that is overdue. Returns the claim on its place.
  absl::StatusOr<Claim> Expire(std::unique_lock<std::mutex>& lock, const SessionKey& key);

  absl::Status Store(const SessionPtr& next, const Session* previous, Arrival arrival);
  void RemoveExpired();

  const SessionOptions options_;
  StateDir* const dir_;
  const int64_t token_bytes_;

  mutable std::mutex mutex_;  // guards what follows
  std::condition_variable_any released_;
  std::map<SessionKey, Entry> entries_;
  // Each holds a tenant, a text and an id, for the sessions of which has_name() is true.
  using Index = std::set<std::tuple<Tenant, std::string, std::string>>;
  Index names_;
  Index creation_keys_;
  Fetch fetch_;
  int64_t memory_bytes_ = 0;

  std::jthread sweeper_;  // last, since it uses all of the above
};

}  // namespace kvrelay
