// What callers can do with sessions. session.proto describes each operation and each field.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <optional>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "common/base/caller.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/serving/session_directory.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_import.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

struct NewSession {
  std::string name;
  std::optional<double> ttl_seconds;  // Absent means the parent's, or else the worker's default.
};

struct AppendResult {
  SessionPtr session;
  std::optional<Usage> usage;  // Absent if an earlier try of the call did the work.
};

struct SessionEdit {
  struct Pop {
    int num_tokens;
  };
  struct Truncate {
    int length;
  };
  struct Remove {
    SlotRange range;
  };
  struct Gather {
    std::vector<int> indices;
    int offset;
  };
  struct Clear {};
  struct SetTtl {
    double seconds;
  };

  // std::monostate means that the caller has set nothing.
  std::variant<std::monostate, Pop, Truncate, Remove, Gather, Window, Clear, SetTtl> change;
  // Whether Remove, Gather or Window closes the gaps that it leaves in the positions.
  bool compacts = false;
};

// Thread-safe; calls block. A call that fails changes nothing, and one that repeats an earlier
// call's idempotency key returns what that call made.
class SessionApi {
 public:
  using Cancel = std::stop_token;

  // The arguments must outlive this.
  SessionApi(const PromptEncoder& encoder, Generator& generator, Sessions& sessions,
             SessionDirectory& directory)
      : encoder_(encoder), generator_(generator), sessions_(sessions), directory_(directory) {}

  absl::StatusOr<SessionPtr> Create(const Caller& caller, const NewSession& options,
                                    const Cancel& cancel) const;
  // Without a `length`, the fork gets all of the parent's tokens.
  absl::StatusOr<SessionPtr> Fork(const Caller& caller, const std::string& parent_id,
                                  std::optional<int> length, const NewSession& options,
                                  const Cancel& cancel) const;
  absl::StatusOr<SessionPtr> Get(const Caller& caller, const std::string& id,
                                 const Cancel& cancel) const;
  // A turn that generates nothing.
  absl::StatusOr<AppendResult> Append(const Caller& caller, const GenerateRequest& request,
                                      const Cancel& cancel) const;
  absl::StatusOr<SessionPtr> Edit(const Caller& caller, const std::string& id,
                                  const SessionEdit& edit, const Cancel& cancel) const;
  absl::Status Delete(const Caller& caller, const std::string& id, bool only_if_empty,
                      const Cancel& cancel) const;

  // Passes the sessions' manifest to `on_manifest`, and then their KV to `on_block`.
  absl::Status Export(const Caller& caller, const std::vector<std::string>& ids,
                      const ExportFormat& format,
                      absl::FunctionRef<absl::Status(const StateManifest&)> on_manifest,
                      BlockSink on_block, const Cancel& cancel) const;
  // `write_blocks` must Write() all of the KV. It is not called if the import cannot succeed, or an
  // earlier try has. The target's tenant, retry key and urgency are taken from `caller`.
  absl::StatusOr<std::vector<SessionPtr>> Import(
      const Caller& caller, StateManifest manifest, ImportTarget target,
      absl::FunctionRef<absl::Status(SessionImport&)> write_blocks, const Cancel& cancel) const;

 private:
  // Adds the session that `draft` returns, unless an earlier try of the call has made it.
  absl::StatusOr<SessionPtr> Add(const Caller& caller, const std::string& name,
                                 const std::string& parent_id,
                                 absl::FunctionRef<absl::StatusOr<Session>()> draft,
                                 const Cancel& cancel) const;
  absl::Status Apply(const SessionEdit& edit, Session& session, const Cancel& cancel,
                     Urgency urgency) const;
  absl::Status Shorten(Session& session, int num_tokens, const Cancel& cancel,
                       Urgency urgency) const;

  const PromptEncoder& encoder_;
  Generator& generator_;
  Sessions& sessions_;
  SessionDirectory& directory_;
};

}  // namespace kvrelay
