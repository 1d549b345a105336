#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "common/engine/generator.h"
#include "decode_service/sessions/session_table.h"
#include "decode_service/sessions/spool.h"

namespace kvrelay {

enum class Residence { kPool, kHost, kDisk, kTokens };

// Where a session's KV is at some moment.
struct Footprint {
  Residence residence = Residence::kPool;
  std::vector<PageId> pages;
  std::vector<PageId> shared_pages;
  // Whether the pages came from elsewhere, so that their tokens might give other bits here.
  bool has_other_numerics = false;
};

// A decode worker's sessions, and all that can be done to their KV. A call that fails changes
// nothing. Thread-safe; calls block, so none is for the engine thread.
class Sessions {
 public:
  using Claim = SessionTable::Claim;

  // `engine` must be running. It and `generator` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Sessions>> Open(Engine& engine, const Generator& generator,
                                                        const SessionOptions& options);
  ~Sessions();

  SessionTable& table() { return table_; }
  bool is_durable() const { return dir_ != nullptr; }
  // Null if sessions are in memory only.
  StateDir* dir() const { return dir_.get(); }
  SpoolSpace& spool_space() const { return spool_space_; }
  Engine& engine() const { return engine_; }

  // An empty session that is not in the table yet.
  Session Blank(std::string name, std::optional<double> ttl_seconds,
                Tenant tenant = kNoTenant) const;

  // Cuts a copy of a session to its first `num_tokens`, in pages that it shares with the original.
  absl::Status Truncate(Session& session, int num_tokens) const;
  absl::Status Edit(Session& session, const KvEdit& edit, const std::stop_token& cancel,
                    Urgency urgency = {}) const;
  // Gives a copy of a session that was truncated a file without the KV of what was cut.
  absl::Status RewriteKvFile(Session& session, const std::stop_token& cancel,
                             Urgency urgency) const;
  // Makes `kept` the KV of a copy of a session, and ends its loan.
  absl::Status Adopt(Session& session, KeptSequence& kept) const;
  // The same for KV that came from outside: that of `snapshot`, at these places of `pages`.
  absl::Status Adopt(Session& session, Snapshot snapshot, const PinnedPages& pages,
                     std::span<const int> places) const;

  // Makes `request` continue the first `num_tokens` of the session.
  absl::Status SetHistory(const Session& session, int num_tokens, GenerationRequest& request) const;
  // Brings the session's KV into the pool, if it is not there, and holds it.
  absl::StatusOr<std::shared_ptr<KeptSequence>> Load(const Session& session,
                                                     const std::stop_token& cancel,
                                                     std::optional<KvEdit> edit = {},
                                                     Urgency urgency = {}) const;

  Footprint Locate(const Session& session) const;
  // All at one moment.
  std::vector<Footprint> Locate(std::span<const SessionPtr> sessions) const;

 private:
  Sessions(Engine& engine, const Generator& generator, const SessionOptions& options,
           std::unique_ptr<StateDir> dir, std::vector<Session> stored);

  Engine& engine_;
  const Generator& generator_;
  const double default_ttl_seconds_;
  const std::unique_ptr<StateDir> dir_;
  mutable SpoolSpace spool_space_;
  SessionTable table_;
};

// The edits that users ask for, checked against a session of `num_tokens`.
absl::StatusOr<KvEdit> RemoveEdit(SlotRange removed, int num_tokens, bool compacts);
absl::StatusOr<KvEdit> GatherEdit(std::span<const int> indices, int offset, int num_tokens,
                                  bool compacts);
absl::StatusOr<KvEdit> WindowEdit(const Window& window, int num_tokens, bool compacts);

}  // namespace kvrelay
