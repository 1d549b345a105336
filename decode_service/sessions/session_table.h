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

#include "decode_service/sessions/ownership.h"
#include "decode_service/sessions/response_index.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

class StateDir;

absl::Status NoSuchSession(const std::string& id);
absl::Status NameTaken(const std::string& name);

// Why a session comes to a worker. One from a draining peer may have nowhere else to go, so the
// worker takes it beyond --max-sessions, and up to twice --session-memory.
enum class Arrival { kOnRequest, kFromDrain };

// A worker's sessions by id and name, with their claims and their expiry. If there is a state
// directory, a change is on disk before anyone can see it. Thread-safe.
class SessionTable {
 public:
  // The exclusive right to change one session. It runs the state machine of ownership.h, and does
  // the writes that the machine asks for. A call that fails leaves the session as it was.
  class Claim {
   public:
    Claim(Claim&& other) noexcept
        : table_(std::exchange(other.table_, nullptr)),
          session_(std::move(other.session_)),
          state_(std::move(other.state_)) {}
    ~Claim();

    const Session& session() const { return *session_; }

    // Makes `next` the session's new version. The worker must own the session.
    absl::StatusOr<SessionPtr> Commit(Session next);
    absl::Status Remove();

    // Steps the machine and does its write. The caller then sends what the result says. `contents`
    // are the session that a Change or Received event brings.
    absl::StatusOr<ownership::Transition> Handle(const ownership::Event& event,
                                                 std::optional<Session> contents = std::nullopt);

   private:
    friend class SessionTable;
    Claim(SessionTable& table, SessionPtr session)
        : table_(&table), session_(std::move(session)), state_{session_->ownership} {}
    absl::Status Store(const Ownership& next, std::optional<Session> contents, Arrival arrival);
    absl::Status Erase(const Ownership& next);

    SessionTable* table_;
    SessionPtr session_;
    ownership::State state_;
  };

  // Takes the claimed session over from the peer that owns it.
  using Fetch = std::function<absl::Status(Claim&, const std::stop_token& cancel)>;

  // `stored` are the sessions in `dir`, which may be null. One token's KV takes `token_bytes`,
  // the pool holds `pool_tokens`, and a hybrid's recurrent state takes `state_bytes`.
  SessionTable(const SessionOptions& options, StateDir* dir, std::vector<Session> stored,
               int64_t token_bytes, int64_t pool_tokens, int64_t state_bytes = 0);

  // Tells the table that the worker has peers. Find() and Acquire() then fetch a session that the
  // worker does not own, and a removal leaves a tombstone for the peers to see.
  void set_fetch(Fetch fetch);

  // Adds a new session, and gives it its id and its times.
  absl::StatusOr<SessionPtr> Add(Session session);
  // Returns the error that Add() would now give for this name and time-to-live, if any.
  absl::Status CheckNew(const Session& session) const;
  // Checks --session-memory for `num_tokens` of KV that cannot be rebuilt, and that would take the
  // place of `replaced`, which may be null.
  absl::Status CheckRoom(int64_t num_tokens, const Session* replaced,
                         Arrival arrival = Arrival::kOnRequest) const;

  // Stores a response under the id that it has, in place of any other, and gives it its times. Then
  // removes whichever responses the limits have no room for.
  absl::Status PutResponse(Session response, const std::stop_token& cancel);
  const ResponseLimits& response_limits() const { return options_.responses; }
  ResponseIndex::Totals response_totals() const;

  // Returns the session's latest version, without waiting for a change that is under way. Neither
  // this nor Acquire() finds a session of another `kind`.
  absl::StatusOr<SessionPtr> Find(const SessionKey& key, const std::stop_token& cancel = {},
                                  SessionKind kind = SessionKind::kUser);
  // Returns the tenant's owned, arriving and unreadable sessions, oldest first. A `name` that is
  // not empty selects among them.
  std::vector<SessionPtr> List(Tenant tenant = kNoTenant, const std::string& name = "") const;
  // Returns the ids of the sessions with this creation key, by their creation index.
  std::map<int, std::string> ListMade(Tenant tenant, const std::string& creation_key) const;

  // Claims a session for a call. It waits for any other claim, and makes this worker the owner.
  absl::StatusOr<Claim> Acquire(const SessionKey& key, const std::stop_token& cancel,
                                SessionKind kind = SessionKind::kUser);
  // Claims the session in whatever ownership state it has here, without asking the peers.
  absl::StatusOr<Claim> AcquireLocal(const SessionKey& key, const std::stop_token& cancel);
  // Like AcquireLocal(), but returns nullopt at once if the session is claimed or has expired.
  std::optional<Claim> TryAcquireLocal(const SessionKey& key);

  struct Entry {
    SessionPtr session;
    bool is_claimed = false;
    bool is_stored = false;  // False for a tombstone, and while a new session is being saved.
  };

  // Returns the session's entry in any ownership state.
  std::optional<Entry> Inspect(const SessionKey& key) const;
  // These two cover the stored sessions in one ownership state. Count() leaves responses out.
  std::vector<Entry> InspectAll(OwnershipState state, SessionKind kind = SessionKind::kUser) const;
  int64_t Count(OwnershipState state) const;

 private:
  int64_t KvBytes(int64_t num_tokens) const {
    return num_tokens > 0 ? num_tokens * token_bytes_ + state_bytes_ : 0;
  }
  int64_t MemoryOf(const Session& session) const;

  // The functions in this group need the lock.
  absl::Status CheckName(const Session& session) const;
  absl::Status CheckMemory(int64_t size_bytes, Arrival arrival) const;
  void Put(SessionPtr session, bool is_stored);
  void Unindex(const Entry& entry);
  SessionPtr FindOwned(const SessionKey& key) const;
  // Waits until the session is not claimed. A caller that `only_reads` can also go on once the
  // worker owns it.
  absl::Status Await(std::unique_lock<std::mutex>& lock, const SessionKey& key, bool only_reads,
                     const std::stop_token& cancel);
  Claim ClaimNow(const SessionKey& key);
  // Whether the session has expired, is not claimed, and is still to be removed.
  bool IsOverdue(const SessionKey& key) const;
  // Unlocks, and removes a session that is not claimed. Returns the claim on its emptied entry.
  absl::StatusOr<Claim> Expire(std::unique_lock<std::mutex>& lock, const SessionKey& key);

  absl::Status Store(const SessionPtr& next, const Session* previous, Arrival arrival);
  void RemoveExpired();
  void TrimResponses();

  const SessionOptions options_;
  StateDir* const dir_;
  const int64_t token_bytes_;
  const int64_t state_bytes_;

  mutable std::mutex mutex_;  // Guards the members below.
  std::condition_variable_any released_;
  std::map<SessionKey, Entry> entries_;
  // A tenant, a name or creation key, and an id. Only users' sessions with has_name() are in it.
  using Index = std::set<std::tuple<Tenant, std::string, std::string>>;
  Index names_;
  Index creation_keys_;
  ResponseIndex responses_;  // Those that are owned or unreadable.
  Fetch fetch_;
  int64_t memory_bytes_ = 0;

  std::jthread sweeper_;  // Last, since it uses all of the above.
};

}  // namespace kvrelay
