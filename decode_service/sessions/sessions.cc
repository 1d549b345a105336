#include "decode_service/sessions/sessions.h"

#include <algorithm>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

// A small --session-memory must leave room to import what it can hold from a file of a wider type.
constexpr int64_t kMinSpoolBytes = 64 << 20;

// For the engine thread.
Footprint FootprintOf(const Session& session) {
  Footprint footprint;
  const SessionKv* const kept = session.snapshot->kv.get();
  if (const PageTable* const sequence = kept ? kept->pages() : nullptr) {
    footprint.pages.assign(sequence->pages().begin(), sequence->pages().end());
    footprint.shared_pages = sequence->SharedPages();
    footprint.has_other_numerics = !kept->is_publishable() && !kept->saved();
  } else if (session.standing == Standing::kUnreadable) {
    footprint.residence = Residence::kDisk;
  } else if (kept && kept->saved()) {
    footprint.residence = session.file ? Residence::kDisk : Residence::kHost;
  } else if (session.snapshot->size() > 0) {
    footprint.residence = Residence::kTokens;
  }
  return footprint;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Sessions>> Sessions::Open(Engine& engine, const Generator& generator,
                                                         const SessionOptions& options) {
  std::unique_ptr<StateDir> dir;
  std::vector<Session> stored;
  if (!options.state_dir.empty() || options.default_dir) {
    KVRELAY_ASSIGN_OR_RETURN(dir, StateDir::Open(options, engine));
    KVRELAY_ASSIGN_OR_RETURN(stored, dir->Load());
  }
  return std::unique_ptr<Sessions>(
      new Sessions(engine, generator, options, std::move(dir), std::move(stored)));
}

Sessions::Sessions(Engine& engine, const Generator& generator, const SessionOptions& options,
                   std::unique_ptr<StateDir> dir, std::vector<Session> stored)
    : engine_(engine),
      generator_(generator),
      default_ttl_seconds_(options.ttl_seconds),
      dir_(std::move(dir)),
      spool_space_{dir_.get(), std::max(options.memory_bytes, kMinSpoolBytes)},
      table_(options, dir_.get(), std::move(stored), engine.geometry().TokenBytes()) {}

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
  if (num_tokens < whole.size()) {
    part.provenance.Truncate(num_tokens);
    session.transcript.Truncate(num_tokens, whole.tokens, generator_.tokenizer());
  }
  if (whole.kv) {
    engine_.Call([&](SessionKvCache& shelf, Model&) {
      part.kv = shelf.Fork(*whole.kv, num_tokens, part.can_be_rebuilt());
    });
  }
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
                           Load(session, cancel, edit, urgency));
  if (kept->snapshot.size() < session.snapshot->size()) {
    session.transcript.Keep(edit.kept, session.snapshot->tokens, generator_.tokenizer());
  }
  return Adopt(session, *kept);
}

absl::Status Sessions::RewriteKvFile(Session& session, const std::stop_token& cancel,
                                     Urgency urgency) const {
  if (!session.file) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<KeptSequence> kept,
                           Load(session, cancel, std::nullopt, urgency));
  return Adopt(session, *kept);
}

absl::Status Sessions::Adopt(Session& session, KeptSequence& kept) const {
  const PinnedPages pages = *std::exchange(kept.pages, std::nullopt);
  session.file.reset();
  if (dir_ && !kept.snapshot.can_be_rebuilt()) {
    KVRELAY_ASSIGN_OR_RETURN(session.file, dir_->SaveKv(kept.snapshot, pages));
    engine_.Call([&](SessionKvCache&, Model&) { kept.snapshot.kv->set_saved(session.file); });
  }
  session.snapshot = std::make_shared<Snapshot>(std::move(kept.snapshot));
  return absl::OkStatus();
}

absl::Status Sessions::Adopt(Session& session, Snapshot snapshot, const PinnedPages& pages,
                             std::span<const int> places) const {
  KeptSequence kept{std::move(snapshot)};
  engine_.Call([&](SessionKvCache& shelf, Model&) {
    const PinnedPages& loan = kept.pages.emplace(pages.Select(places, kept.snapshot.size()));
    kept.snapshot.kv =
        shelf.Keep(loan.Fork(), kept.snapshot.can_be_rebuilt(), /*is_publishable=*/false);
  });
  return Adopt(session, kept);
}

absl::Status Sessions::SetHistory(const Session& session, int num_tokens,
                                  GenerationRequest& request) const {
  request.tenant = session.tenant;
  request.history = session.snapshot;
  request.num_history_tokens = num_tokens;
  request.keeps_kv = true;
  if (!session.file || num_tokens == 0) return absl::OkStatus();
  const Snapshot& snapshot = *session.snapshot;
  return session.file->Open(
      FingerprintOfKv(engine_.model_info(), {snapshot.provenance.has_long_factors}),
      snapshot.tokens);
}

absl::StatusOr<std::shared_ptr<KeptSequence>> Sessions::Load(const Session& session,
                                                             const std::stop_token& cancel,
                                                             std::optional<KvEdit> edit,
                                                             Urgency urgency) const {
  GenerationRequest request{.id = RandomId(),
                            .urgency = urgency,
                            .prompt = session.snapshot->tokens,
                            .samples = false,
                            .edit = std::move(edit)};
  KVRELAY_RETURN_IF_ERROR(SetHistory(session, session.snapshot->size(), request));
  KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate result,
                           generator_.Run(std::move(request), cancel));
  return result.kept;
}

Footprint Sessions::Locate(const Session& session) const {
  Footprint footprint;
  engine_.Call([&](SessionKvCache&, Model&) { footprint = FootprintOf(session); });
  return footprint;
}

std::vector<Footprint> Sessions::Locate(std::span<const SessionPtr> sessions) const {
  std::vector<Footprint> footprints;
  if (sessions.empty()) return footprints;  // without waiting for the engine's step
  engine_.Call([&](SessionKvCache&, Model&) {
    for (const SessionPtr& session : sessions) footprints.push_back(FootprintOf(*session));
  });
  return footprints;
}

absl::StatusOr<KvEdit> RemoveEdit(SlotRange removed, int num_tokens, bool compacts) {
  if (removed.begin < 0 || removed.begin > removed.end || removed.end > num_tokens) {
    return InvalidArgument("remove needs 0 <= start <= stop <= the session's ", num_tokens,
                           " tokens, not [", removed.begin, ", ", removed.end, ")");
  }
  return Removal(removed, num_tokens, compacts ? Gaps::kCompact : Gaps::kKeep);
}

absl::StatusOr<KvEdit> GatherEdit(std::span<const int> indices, int offset, int num_tokens,
                                  bool compacts) {
  if (offset < 0 || offset > num_tokens) {
    return InvalidArgument("offset must be from 0 to the session's ", num_tokens, " tokens, not ",
                           offset);
  }
  KvEdit edit{{{0, offset}}, compacts ? Gaps::kCompact : Gaps::kKeep};
  for (const int index : indices) {
    const int lowest = edit.kept.back().end;
    if (index < lowest || index >= num_tokens) {
      return InvalidArgument("indices must ascend, from the offset on and below the session's ",
                             num_tokens, " tokens, but ", index, " comes where ", lowest,
                             " or more was due");
    }
    if (index > lowest) edit.kept.push_back({index, index});
    ++edit.kept.back().end;
  }
  return edit;
}

absl::StatusOr<KvEdit> WindowEdit(const Window& window, int num_tokens, bool compacts) {
  KVRELAY_RETURN_IF_ERROR(ValidateWindow(window));
  if (window.capacity() == 0) return InvalidArgument("the window is empty; set sink or recent");
  return Removal(window.Outside(num_tokens), num_tokens, compacts ? Gaps::kMoveSinks : Gaps::kKeep);
}

}  // namespace kvrelay
