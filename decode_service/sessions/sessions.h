#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "common/engine/engine.h"
#include "common/engine/request.h"
#include "common/engine/update.h"
#include "common/text/tokenizer.h"
#include "decode_service/sessions/session_table.h"
#include "decode_service/sessions/spool.h"

namespace kvrelay {

// kTokens means that the KV has been dropped, and will be computed again.
enum class Residence { kPool, kHost, kDisk, kTokens };

// Where a session's KV is at some moment.
struct Footprint {
  Residence residence = Residence::kPool;
  std::vector<PageId> pages;
  std::vector<PageId> shared_pages;
  // Whether the pages came from elsewhere, so that their tokens might give other bits here. False
  // if the KV also has a swapped-out copy, which is what it would be restored from.
  bool is_foreign = false;
  StateId state = kNoState;  // A hybrid's, if it is in the pool.
  std::vector<PageId> window_pages = {};
};

// The session store: a decode worker's sessions, and the operations on their KV. A call that fails
// changes nothing. Thread-safe; calls block, so none is for the engine thread.
class Sessions {
 public:
  // `engine` must be running. `source`, which may be null, computes KV that has to be rebuilt. All
  // three must outlive the result.
  static absl::StatusOr<std::unique_ptr<Sessions>> Open(Engine& engine, const Tokenizer& tokenizer,
                                                        KvSource* source,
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

  // The methods that take a Session& change the caller's copy of a session, which the caller then
  // commits to the table.

  // Keeps the first `num_tokens`, in pages that are shared with the original.
  absl::Status Truncate(Session& session, int num_tokens) const;
  absl::Status Edit(Session& session, const KvEdit& edit, const std::stop_token& cancel,
                    Urgency urgency = {}) const;
  // Gives a truncated session a new file, without the KV of the tokens that were cut.
  absl::Status RewriteKvFile(Session& session, const std::stop_token& cancel,
                             Urgency urgency) const;
  // Makes `kept` the session's KV, saves it if tokens cannot rebuild it, and unpins its pages.
  absl::Status Adopt(Session& session, KeptSequence& kept) const;
  // The same for KV that came from outside: that of `snapshot`, at these indices of `pages`.
  absl::Status Adopt(Session& session, Snapshot snapshot, const PinnedPages& pages,
                     std::span<const int> indices) const;

  // Makes `request` continue the first `num_tokens` of the session, and keep its KV.
  absl::Status SetHistory(const Session& session, int num_tokens, Request& request) const;
  // Brings the session's KV into the pool, if it is not there, and pins it. `task` is a FillTask,
  // or an EditTask for an edited copy.
  absl::StatusOr<std::shared_ptr<KeptSequence>> Load(const Session& session,
                                                     const std::stop_token& cancel,
                                                     Task task = FillTask{},
                                                     Urgency urgency = {}) const;

  Footprint Locate(const Session& session) const;
  // Locates all of them at the same moment.
  std::vector<Footprint> Locate(std::span<const SessionPtr> sessions) const;

 private:
  Sessions(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
           const SessionOptions& options, std::unique_ptr<StateDir> dir,
           std::vector<Session> stored);

  Engine& engine_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  const double default_ttl_seconds_;
  const std::unique_ptr<StateDir> dir_;
  mutable SpoolSpace spool_space_;
  SessionTable table_;
};

}  // namespace kvrelay
