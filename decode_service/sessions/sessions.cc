#include "decode_service/sessions/sessions.h"

#include <algorithm>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "common/kv/session_kv.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

// Spools may hold at least this much, even with a small --session-memory: a file of a wider type
// takes more room in a spool than its KV will take in the pool.
constexpr int64_t kMinSpoolBytes = 64 << 20;

Footprint FootprintOf(const Session& session, KvLocation location) {
  if (location.is_in_pool) {
    return {Residence::kPool,
            std::move(location.pages),
            std::move(location.shared_pages),
            location.is_foreign && !location.is_swapped,
            location.state,
            std::move(location.window_pages)};
  }
  if (session.state() == OwnershipState::kUnreadable) return {Residence::kDisk};
  if (location.is_swapped) return {session.file ? Residence::kDisk : Residence::kHost};
  return {session.snapshot->size() > 0 ? Residence::kTokens : Residence::kPool};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Sessions>> Sessions::Open(Engine& engine, const Tokenizer& tokenizer,
                                                         KvSource* source,
                                                         const SessionOptions& options) {
  std::unique_ptr<StateDir> dir;
  std::vector<Session> stored;
  if (!options.state_dir.empty() || options.default_dir) {
    KVRELAY_ASSIGN_OR_RETURN(dir, StateDir::Open(options, engine));
    KVRELAY_ASSIGN_OR_RETURN(stored, dir->Load());
  }
  return std::unique_ptr<Sessions>(
      new Sessions(engine, tokenizer, source, options, std::move(dir), std::move(stored)));
}

Sessions::Sessions(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
                   const SessionOptions& options, std::unique_ptr<StateDir> dir,
                   std::vector<Session> stored)
    : engine_(engine),
      tokenizer_(tokenizer),
      source_(source),
      default_ttl_seconds_(options.ttl_seconds),
      dir_(std::move(dir)),
      spool_space_{dir_.get(), std::max(options.memory_bytes, kMinSpoolBytes)},
      table_(options, dir_.get(), std::move(stored), engine.geometry().TokenBytes(),
             int64_t{engine.limits().num_pages} * engine.limits().page_size,
             engine.geometry().StateBytes()) {}

Sessions::~Sessions() = default;

Session Sessions::Blank(std::string name, std::optional<double> ttl_seconds, Tenant tenant) const {
  return {.name = std::move(name),
          .ttl_seconds = ttl_seconds.value_or(default_ttl_seconds_),
          .tenant = tenant};
}

absl::Status Sessions::Truncate(Session& session, int num_tokens) const {
  const Snapshot& whole = *session.snapshot;
  if (num_tokens < 0 || num_tokens > whole.size()) {
    return InvalidArgument("the length must be from 0 to the session's ", whole.size(),
                           " tokens, not ", num_tokens);
  }
  Snapshot part{{whole.tokens.begin(), whole.tokens.begin() + num_tokens}, whole.provenance};
  // A recurrent state cannot be cut. It is computed again, from the nearest snapshot, when needed.
  const bool loses_state = num_tokens < whole.size() && engine_.model_info().is_hybrid();
  if (loses_state) {
    KVRELAY_RETURN_IF_ERROR(RequireKnownTokens(part.tokens));
    part.provenance = {.has_long_factors = whole.provenance.has_long_factors};
  }
  if (num_tokens < whole.size()) {
    part.provenance.Truncate(num_tokens);
    session.transcript.Truncate(num_tokens, whole.tokens, tokenizer_);
  }
  if (whole.kv && !loses_state) part.kv = engine_.ForkKv(*whole.kv, num_tokens, part.provenance);
  if (part.can_be_rebuilt()) session.file.reset();
  session.snapshot = std::make_shared<Snapshot>(std::move(part));
  return absl::OkStatus();
}

absl::Status Sessions::Edit(Session& session, const KvEdit& edit, const std::stop_token& cancel,
                            Urgency urgency) const {
  if (edit.gaps != Gaps::kKeep) {
    KVRELAY_RETURN_IF_ERROR(RequireRope(engine_.model_info(), "positions=compact"));
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<KeptSequence> kept,
                           Load(session, cancel, EditTask{edit}, urgency));
  if (kept->snapshot.size() < session.snapshot->size()) {
    session.transcript.Keep(edit.kept, session.snapshot->tokens, tokenizer_);
  }
  return Adopt(session, *kept);
}

absl::Status Sessions::RewriteKvFile(Session& session, const std::stop_token& cancel,
                                     Urgency urgency) const {
  if (!session.file) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<KeptSequence> kept,
                           Load(session, cancel, FillTask{}, urgency));
  return Adopt(session, *kept);
}

absl::Status Sessions::Adopt(Session& session, KeptSequence& kept) const {
  const PinnedPages pages = *std::exchange(kept.pages, std::nullopt);
  session.file.reset();
  if (dir_ && !kept.snapshot.can_be_rebuilt()) {
    KVRELAY_ASSIGN_OR_RETURN(session.file, dir_->SaveKv(kept.snapshot, pages));
    engine_.AttachSwapped(*kept.snapshot.kv, session.file);
  }
  if (session.is_response()) engine_.DemoteKv(kept.snapshot.kv);
  session.snapshot = std::make_shared<Snapshot>(std::move(kept.snapshot));
  return absl::OkStatus();
}

absl::Status Sessions::Adopt(Session& session, Snapshot snapshot, const PinnedPages& pages,
                             std::span<const int> indices) const {
  snapshot.provenance.is_foreign = true;
  KeptSequence kept = engine_.KeepKv(std::move(snapshot), pages, indices);
  return Adopt(session, kept);
}

absl::Status Sessions::SetHistory(const Session& session, int num_tokens, Request& request) const {
  request.tenant = session.tenant;
  request.input.history = session.snapshot;
  request.input.num_history_tokens = num_tokens;
  request.keep = Keep::kSnapshot;
  if (!session.file || num_tokens == 0) return absl::OkStatus();
  const Snapshot& snapshot = *session.snapshot;
  return session.file->Open(
      FingerprintOfKv(engine_.model_info(), {snapshot.provenance.has_long_factors}),
      snapshot.tokens);
}

absl::StatusOr<std::shared_ptr<KeptSequence>> Sessions::Load(const Session& session,
                                                             const std::stop_token& cancel,
                                                             Task task, Urgency urgency) const {
  Request request{.id = RandomId(),
                  .urgency = urgency,
                  .input = {.tokens = session.snapshot->tokens, .source = source_},
                  .task = std::move(task)};
  KVRELAY_RETURN_IF_ERROR(SetHistory(session, session.snapshot->size(), request));
  KVRELAY_ASSIGN_OR_RETURN(const RequestUpdate result, engine_.Execute(std::move(request), cancel));
  return result.kept;
}

Footprint Sessions::Locate(const Session& session) const {
  return FootprintOf(session, std::move(engine_.LocateKv({&session.snapshot->kv, 1}).front()));
}

std::vector<Footprint> Sessions::Locate(std::span<const SessionPtr> sessions) const {
  std::vector<Footprint> footprints;
  if (sessions.empty()) return footprints;  // This saves waiting for the engine's step.
  std::vector<KvHandle> handles;
  for (const SessionPtr& session : sessions) handles.push_back(session->snapshot->kv);
  std::vector<KvLocation> locations = engine_.LocateKv(handles);
  for (size_t i = 0; i < sessions.size(); ++i) {
    footprints.push_back(FootprintOf(*sessions[i], std::move(locations[i])));
  }
  return footprints;
}

}  // namespace kvrelay
