#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/format/manifest.h"
#include "common/format/relayout.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

// Where an import goes. ImportOpen in session.proto describes the fields that callers set.
struct ImportTarget {
  std::vector<std::string> names;
  std::string session_id;
  bool trusts_geometry = false;
  std::optional<double> ttl_seconds;
  Tenant tenant = kNoTenant;
  bool replaces = false;
  // The call's idempotency key if it fills `session_id`, and otherwise its creation key.
  std::string retry_key;
  Urgency urgency;
};

// Turns a state dict into sessions. The KV waits in a spool until all of it has arrived, and
// then goes through the pool a few sequences at a time, so it may be larger than the pool. Nothing
// changes unless Commit() succeeds.
class SessionImport {
 public:
  // Checks all that can be checked without the KV.
  static absl::StatusOr<std::unique_ptr<SessionImport>> Begin(Sessions& sessions,
                                                              StateManifest manifest,
                                                              const ImportTarget& target,
                                                              const std::stop_token& cancel);

  // Blocks must come in the order that kv_state.proto gives for chunks.
  absl::Status Write(int layer, int first, int count, std::string_view block);
  // Moves the KV from the spool into the pool, waiting for pages. Call it after the last block.
  absl::Status LoadKv(const std::stop_token& cancel);
  // Adds the new sessions to the table, or fills the target session. Call it after LoadKv().
  absl::StatusOr<std::vector<SessionPtr>> Commit(const std::stop_token& cancel);

 private:
  SessionImport(Sessions& sessions, StateManifest manifest, ImportTarget target)
      : sessions_(sessions),
        manifest_(std::move(manifest)),
        target_(std::move(target)),
        coverage_(manifest_),
        spool_(std::in_place, sessions.spool_space()) {}

  absl::Status PrepareSessions(const std::stop_token& cancel);
  absl::Status CheckMayFill(const Session& session) const;
  // Drops the KV, so that each session is computed from its tokens when it is first used.
  void KeepOnlyTokens();
  // Loads the sequences [first, end), at most `max_pages` at a time.
  absl::Status LoadSequences(int first, int end, int max_pages, const std::stop_token& cancel);
  absl::StatusOr<SessionPtr> Fill(const std::stop_token& cancel);

  Sessions& sessions_;
  const StateManifest manifest_;
  const ImportTarget target_;
  Coverage coverage_;
  std::optional<Spool> spool_;          // Empty once the KV is loaded.
  std::vector<Session> drafts_;         // One for each sequence.
  std::vector<bool> has_long_factors_;  // One for each sequence.
};

}  // namespace kvrelay
