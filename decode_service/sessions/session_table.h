#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "decode_service/sessions/session.h"

namespace kvrelay {

class StateDir;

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
    absl::Status Remove();

   private:
    friend class SessionTable;
    Claim(SessionTable& table, SessionPtr session) : table_(&table), session_(std::move(session)) {}

    SessionTable* table_;
    SessionPtr session_;
  };

  // `dir` may be null, and otherwise gives the first sessions. A token's KV takes `token_bytes`.
  SessionTable(const SessionOptions& options, StateDir* dir, int64_t token_bytes);

  // Gives the session its id and its times.
  absl::StatusOr<SessionPtr> Add(Session session);
  // Whether Add() would take this name and time-to-live now.
  absl::Status CheckNew(const std::string& name, double ttl_seconds) const;
  // Whether there is memory now for this many more tokens that cannot be rebuilt, without
  // `replaced`.
  absl::Status CheckRoom(int64_t num_tokens, const Session* replaced) const;

  // As its last change left it.
  absl::StatusOr<SessionPtr> Find(const std::string& id) const;
  // Oldest first.
  std::vector<SessionPtr> List() const;

  // Waits for the present claim, if there is one.
  absl::StatusOr<Claim> Acquire(const std::string& id, const std::stop_token& cancel);

 private:
  struct Entry {
    SessionPtr session;
    bool is_claimed = false;
    bool is_hidden = false;  // while it is first being saved

    bool is_visible() const;
  };

  int64_t MemoryOf(const Session& session) const;
  // These need the lock.
  absl::Status CheckName(const std::string& name) const;
  absl::Status CheckMemory(int64_t size_bytes) const;

  absl::Status Store(const SessionPtr& next, const Session* previous);
  void RemoveExpired();

  const SessionOptions options_;
  StateDir* const dir_;
  const int64_t token_bytes_;

  mutable std::mutex mutex_;  // guards what follows
  std::condition_variable_any released_;
  std::map<std::string, Entry> entries_;
  int64_t memory_bytes_ = 0;

  std::jthread sweeper_;  // last, since it uses all of the above
};

}  // namespace kvrelay
