#include "decode_service/serving/session_api.h"

#include <absl/strings/str_join.h>

#include <functional>
#include <memory>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "decode_service/serving/turn.h"
#include "decode_service/sessions/session_edits.h"

namespace kvrelay {
namespace {

// The value of Session::creation_key. `call` describes the call, so that a caller who uses one
// idempotency key for different calls does not get the session of another.
std::string CreationKey(const Caller& caller, const std::string& call) {
  return caller.idempotency_key.empty() ? "" : Cat(caller.idempotency_key, "\n", call);
}

Urgency UrgencyOf(const Caller& caller) { return {.granted_priority = caller.granted_priority}; }

// Returns nullopt for the edits that move no KV.
std::optional<absl::StatusOr<KvEdit>> AsKvEdit(const SessionEdit& edit, int num_tokens) {
  if (const auto* remove = std::get_if<SessionEdit::Remove>(&edit.change)) {
    return RemoveEdit(remove->range, num_tokens, edit.compacts);
  }
  if (const auto* gather = std::get_if<SessionEdit::Gather>(&edit.change)) {
    return GatherEdit(gather->indices, gather->offset, num_tokens, edit.compacts);
  }
  if (const auto* window = std::get_if<Window>(&edit.change)) {
    return WindowEdit(*window, num_tokens, edit.compacts);
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<SessionPtr> SessionApi::Add(const Caller& caller, const std::string& name,
                                           const std::string& parent_id,
                                           absl::FunctionRef<absl::StatusOr<Session>()> draft,
                                           const Cancel& cancel) const {
  const Creation creation{caller.tenant, {name}, CreationKey(caller, Cat(parent_id, "\n", name))};
  const auto make = [&]() -> absl::StatusOr<std::vector<SessionPtr>> {
    KVRELAY_ASSIGN_OR_RETURN(Session session, draft());
    session.change_keys.clear();
    session.creation_key = creation.key;
    session.creation_index = 0;
    KVRELAY_ASSIGN_OR_RETURN(SessionPtr added, sessions_.table().Add(std::move(session)));
    return std::vector{std::move(added)};
  };
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> made,
                           directory_.Create(creation, make, cancel));
  return made[0];
}

absl::StatusOr<SessionPtr> SessionApi::Create(const Caller& caller, const NewSession& options,
                                              const Cancel& cancel) const {
  const auto draft = [&] {
    return sessions_.Blank(options.name, options.ttl_seconds, caller.tenant);
  };
  return Add(caller, options.name, /*parent_id=*/"", draft, cancel);
}

absl::StatusOr<SessionPtr> SessionApi::Fork(const Caller& caller, const std::string& parent_id,
                                            std::optional<int> length, const NewSession& options,
                                            const Cancel& cancel) const {
  const auto draft = [&]() -> absl::StatusOr<Session> {
    KVRELAY_ASSIGN_OR_RETURN(const SessionPtr parent, Get(caller, parent_id, cancel));
    Session fork = *parent;
    fork.name = options.name;
    fork.ttl_seconds = options.ttl_seconds.value_or(parent->ttl_seconds);
    KVRELAY_RETURN_IF_ERROR(sessions_.Truncate(fork, length.value_or(parent->snapshot->size())));
    return fork;
  };
  return Add(caller, options.name, parent_id, draft, cancel);
}

absl::StatusOr<SessionPtr> SessionApi::Get(const Caller& caller, const std::string& id,
                                           const Cancel& cancel) const {
  return sessions_.table().Find({id, caller.tenant}, cancel);
}

absl::StatusOr<AppendResult> SessionApi::Append(const Caller& caller,
                                                const GenerateRequest& request,
                                                const Cancel& cancel) const {
  Generation generation = MakeGeneration(request.params, caller, /*defaults=*/{});
  generation.request.task = FillTask{};
  absl::StatusOr<Turn> turn = Turn::Begin(sessions_, encoder_, caller, request, generation, cancel);
  AppendResult result;
  if (absl::IsAlreadyExists(turn.status())) {
    KVRELAY_ASSIGN_OR_RETURN(result.session, Get(caller, request.turn.session_id, cancel));
    return result;
  }
  KVRELAY_RETURN_IF_ERROR(turn.status());
  KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate last,
                           generator_.Run(std::move(generation), cancel));
  KVRELAY_ASSIGN_OR_RETURN(result.session, turn->Commit(*last.kept, {}, cancel));
  result.usage = last.usage;
  return result;
}

absl::StatusOr<SessionPtr> SessionApi::Edit(const Caller& caller, const std::string& id,
                                            const SessionEdit& edit, const Cancel& cancel) const {
  SessionTable& table = sessions_.table();
  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim, table.Acquire({id, caller.tenant}, cancel));
  Session next = claim.session();
  if (next.HasChange(caller.idempotency_key)) return table.Find(next.key());
  next.NoteChange(caller.idempotency_key);
  KVRELAY_RETURN_IF_ERROR(Apply(edit, next, cancel, UrgencyOf(caller)));
  if (cancel.stop_requested()) return CallerCancelled();
  return claim.Commit(std::move(next));
}

absl::Status SessionApi::Apply(const SessionEdit& edit, Session& session, const Cancel& cancel,
                               Urgency urgency) const {
  const int size = session.snapshot->size();
  if (const std::optional<absl::StatusOr<KvEdit>> kv_edit = AsKvEdit(edit, size)) {
    KVRELAY_RETURN_IF_ERROR(kv_edit->status());
    return sessions_.Edit(session, kv_edit->value(), cancel, urgency);
  }
  if (edit.compacts) return InvalidArgument("positions=compact goes with remove, gather or window");
  if (const auto* truncate = std::get_if<SessionEdit::Truncate>(&edit.change)) {
    return Shorten(session, truncate->length, cancel, urgency);
  }
  if (const auto* pop = std::get_if<SessionEdit::Pop>(&edit.change)) {
    if (pop->num_tokens < 0 || pop->num_tokens > size) {
      return InvalidArgument("pop must be from 0 to the session's ", size, " tokens, not ",
                             pop->num_tokens);
    }
    return Shorten(session, size - pop->num_tokens, cancel, urgency);
  }
  if (std::holds_alternative<SessionEdit::Clear>(edit.change)) {
    session.snapshot = std::make_shared<Snapshot>();
    session.transcript = {};
    session.file.reset();
    return absl::OkStatus();
  }
  if (const auto* ttl = std::get_if<SessionEdit::SetTtl>(&edit.change)) {
    session.ttl_seconds = ttl->seconds;
    return absl::OkStatus();
  }
  return InvalidArgument("the request has no edit");
}

absl::Status SessionApi::Shorten(Session& session, int num_tokens, const Cancel& cancel,
                                 Urgency urgency) const {
  const bool cuts = num_tokens < session.snapshot->size();
  KVRELAY_RETURN_IF_ERROR(sessions_.Truncate(session, num_tokens));
  return cuts ? sessions_.RewriteKvFile(session, cancel, urgency) : absl::OkStatus();
}

absl::Status SessionApi::Delete(const Caller& caller, const std::string& id, bool only_if_empty,
                                const Cancel& cancel) const {
  const SessionKey key{id, caller.tenant};
  absl::StatusOr<SessionTable::Claim> claim = sessions_.table().Acquire(key, cancel);
  if (!claim.ok()) {
    if (only_if_empty || absl::IsAborted(claim.status())) return claim.status();
    return directory_.DropUnusable(key, cancel).value_or(claim.status());
  }
  if (only_if_empty && claim->session().snapshot->size() > 0) {
    return absl::FailedPreconditionError("the session is not empty");
  }
  return claim->Remove();
}

absl::Status SessionApi::Export(const Caller& caller, const std::vector<std::string>& ids,
                                const ExportFormat& format,
                                absl::FunctionRef<absl::Status(const StateManifest&)> on_manifest,
                                BlockSink on_block, const Cancel& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(const SessionExport source,
                           SessionExport::Begin(sessions_, ids, format, caller.tenant, cancel));
  KVRELAY_RETURN_IF_ERROR(on_manifest(source.manifest()));
  return source.Read(on_block, cancel, UrgencyOf(caller));
}

absl::StatusOr<std::vector<SessionPtr>> SessionApi::Import(
    const Caller& caller, StateManifest manifest, ImportTarget target,
    absl::FunctionRef<absl::Status(SessionImport&)> write_blocks, const Cancel& cancel) const {
  target.tenant = caller.tenant;
  target.retry_key = caller.idempotency_key;
  target.urgency = UrgencyOf(caller);
  const bool creates = target.session_id.empty();
  Creation creation{caller.tenant, target.names};
  if (creates) {
    const size_t names_hash = std::hash<std::string>()(absl::StrJoin(target.names, "\n"));
    target.retry_key = creation.key = CreationKey(caller, Cat("import ", names_hash));
    creation.names.resize(manifest.sequences.size());
    absl::StatusOr<std::vector<SessionPtr>> made = directory_.FindMade(creation, cancel);
    if (!made.ok() || !made->empty()) return made;
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<SessionImport> import,
                           SessionImport::Begin(sessions_, std::move(manifest), target, cancel));
  KVRELAY_RETURN_IF_ERROR(write_blocks(*import));
  KVRELAY_RETURN_IF_ERROR(import->LoadKv(cancel));
  const auto commit = [&] { return import->Commit(cancel); };
  return creates ? directory_.Create(creation, commit, cancel) : commit();
}

}  // namespace kvrelay
