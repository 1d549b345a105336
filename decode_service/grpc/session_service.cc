#include "decode_service/grpc/session_service.h"

#include <absl/functional/function_ref.h>

#include <string>
#include <vector>

#include "common/base/refusals.h"
#include "common/net/convert.h"
#include "common/net/state_proto.h"
#include "common/server/blocking_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/grpc/session_proto.h"
#include "decode_service/grpc/session_transfer.h"
#include "decode_service/migration/session_fleet.h"
#include "decode_service/serving/turn.h"
#include "kvrelay/v1/session.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;
using Cancel = std::stop_token;

v1::GenerateRequest AsGenerateRequest(const v1::AppendToSessionRequest& append) {
  v1::GenerateRequest request;
  request.set_session_id(append.session_id());
  request.set_resend(append.resend());
  if (append.has_window()) *request.mutable_window() = append.window();
  if (append.has_text()) request.set_text(append.text());
  if (append.has_token_ids()) *request.mutable_token_ids() = append.token_ids();
  if (append.has_chat()) *request.mutable_chat() = append.chat();
  if (append.has_parts()) *request.mutable_parts() = append.parts();
  return request;
}

// Each handler runs on a thread of its own, and may block.
class Handlers {
 public:
  Handlers(const GenerateContext& context, SessionFleet& fleet)
      : context_(context),
        fleet_(fleet),
        sessions_(context.sessions),
        table_(context.sessions.table()) {}

  absl::Status Handle(const v1::CreateSessionRequest& request, v1::CreateSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    const auto draft = [&] {
      return sessions_.Blank(request.name(), TtlOf(request), caller.tenant);
    };
    return Describe(Add(request.name(), /*parent_id=*/"", draft, caller, cancel), response);
  }

  absl::Status Handle(const v1::GetSessionRequest& request, v1::GetSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const SessionPtr session,
                             table_.Find({request.session_id(), caller.tenant}, cancel));
    if (request.with_contents()) {
      const Snapshot& snapshot = *session->snapshot;
      response.mutable_token_ids()->Add(snapshot.tokens.begin(), snapshot.tokens.end());
      AddRuns(snapshot.provenance.positions.Runs(snapshot.size()), *response.mutable_positions());
      for (const Transcript::Message& message : session->transcript.messages) {
        v1::ChatMessage& added = *response.add_messages();
        added.set_role(message.text->role);
        added.set_content(message.text->content);
      }
    }
    return Describe(session, response);
  }

  absl::Status Handle(const v1::ListSessionsRequest& request, v1::ListSessionsResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(response, fleet_.List(caller.tenant, request.name(), cancel));
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::AppendToSessionRequest& append,
                      v1::AppendToSessionResponse& response, const Caller& caller,
                      const Cancel& cancel) const {
    const v1::GenerateRequest proto = AsGenerateRequest(append);
    GenerationRequest request = FromProto(proto, caller);
    request.samples = false;
    absl::StatusOr<Turn> turn =
        Turn::Begin(sessions_, context_.encoder, caller, proto, request, cancel);
    if (absl::IsAlreadyExists(turn.status()))
      return Describe(table_.Find({append.session_id(), caller.tenant}, cancel), response);
    KVRELAY_RETURN_IF_ERROR(turn.status());
    KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate result,
                             context_.generator.Run(std::move(request), cancel));
    *response.mutable_usage() = kvrelay::ToProto(result.usage);
    return Describe(turn->Commit(*result.kept, {}, cancel), response);
  }

  absl::Status Handle(const v1::ForkSessionRequest& request, v1::ForkSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    const auto draft = [&]() -> absl::StatusOr<Session> {
      KVRELAY_ASSIGN_OR_RETURN(const SessionPtr parent,
                               table_.Find({request.session_id(), caller.tenant}, cancel));
      Session fork = *parent;
      fork.name = request.name();
      fork.ttl_seconds = TtlOf(request).value_or(parent->ttl_seconds);
      KVRELAY_RETURN_IF_ERROR(sessions_.Truncate(
          fork, request.has_length() ? request.length() : parent->snapshot->size()));
      return fork;
    };
    return Describe(Add(request.name(), request.session_id(), draft, caller, cancel), response);
  }

  absl::Status Handle(const v1::EditSessionRequest& request, v1::EditSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(Sessions::Claim claim,
                             table_.Acquire({request.session_id(), caller.tenant}, cancel));
    Session next = claim.session();
    if (next.HasChange(caller.idempotency_key)) return Describe(table_.Find(next.key()), response);
    next.NoteChange(caller.idempotency_key);
    KVRELAY_RETURN_IF_ERROR(
        Edit(request, next, cancel, {.granted_priority = caller.granted_priority}));
    if (cancel.stop_requested()) return CallerCancelled();
    return Describe(claim.Commit(std::move(next)), response);
  }

  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse&,
                      const Caller& caller, const Cancel& cancel) const {
    const SessionKey key{request.session_id(), caller.tenant};
    absl::StatusOr<Sessions::Claim> claim = table_.Acquire(key, cancel);
    if (!claim.ok()) {
      if (request.only_if_empty() || absl::IsAborted(claim.status())) return claim.status();
      return fleet_.DropUnusable(key, cancel).value_or(claim.status());
    }
    if (request.only_if_empty() && claim->session().snapshot->size() > 0) {
      return absl::FailedPreconditionError("the session is not empty");
    }
    return claim->Remove();
  }

  absl::Status Export(const v1::ExportSessionsRequest& request, ExportCall& call) const {
    return ServeExport(sessions_, request, call, context_.stall_timeout);
  }

  absl::Status Import(ImportCall& call, v1::ImportSessionsResponse& response) const {
    return ServeImport(sessions_, fleet_, call, response, context_.stall_timeout);
  }

 private:
  using EditRequest = v1::EditSessionRequest;

  // Adds the session that `draft` returns, unless an earlier try of the call has made it.
  absl::StatusOr<SessionPtr> Add(const std::string& name, const std::string& parent_id,
                                 absl::FunctionRef<absl::StatusOr<Session>()> draft,
                                 const Caller& caller, const Cancel& cancel) const {
    const Creation creation{caller.tenant, {name}, CreationKey(caller, Cat(parent_id, "\n", name))};
    const auto make = [&]() -> absl::StatusOr<std::vector<SessionPtr>> {
      KVRELAY_ASSIGN_OR_RETURN(Session session, draft());
      session.change_keys.clear();
      session.creation_key = creation.key;
      session.creation_index = 0;
      KVRELAY_ASSIGN_OR_RETURN(SessionPtr added, table_.Add(std::move(session)));
      return std::vector{std::move(added)};
    };
    KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> made,
                             fleet_.Create(creation, make, cancel));
    return made[0];
  }

  absl::Status Shorten(Session& session, int num_tokens, const Cancel& cancel,
                       Urgency urgency) const {
    const bool cuts = num_tokens < session.snapshot->size();
    KVRELAY_RETURN_IF_ERROR(sessions_.Truncate(session, num_tokens));
    return cuts ? sessions_.RewriteKvFile(session, cancel, urgency) : absl::OkStatus();
  }

  template <typename Response>
  absl::Status Describe(const absl::StatusOr<SessionPtr>& session, Response& response) const {
    KVRELAY_RETURN_IF_ERROR(session.status());
    *response.mutable_session() = kvrelay::Describe(sessions_, *session);
    return absl::OkStatus();
  }

  absl::Status Edit(const EditRequest& request, Session& session, const Cancel& cancel,
                    Urgency urgency) const {
    if (!v1::PositionMode_IsValid(request.positions())) {
      return InvalidArgument("positions must be KEEP or COMPACT, not ", request.positions());
    }
    const int size = session.snapshot->size();
    const bool compacts = request.positions() == v1::POSITION_MODE_COMPACT;
    const auto apply = [&](const absl::StatusOr<KvEdit>& edit) {
      return edit.ok() ? sessions_.Edit(session, *edit, cancel, urgency) : edit.status();
    };
    if (request.has_remove()) {
      return apply(RemoveEdit({request.remove().start(), request.remove().stop()}, size, compacts));
    }
    if (request.has_gather()) {
      return apply(GatherEdit(AsSpan(request.gather().indices()), request.gather().offset(), size,
                              compacts));
    }
    if (request.has_window()) return apply(WindowEdit(FromProto(request.window()), size, compacts));
    if (compacts) return InvalidArgument("positions=compact goes with remove, gather or window");
    if (request.has_truncate()) return Shorten(session, request.truncate(), cancel, urgency);
    if (request.has_pop()) {
      if (request.pop() >= 0 && request.pop() <= size)
        return Shorten(session, size - request.pop(), cancel, urgency);
      return InvalidArgument("pop must be from 0 to the session's ", size, " tokens, not ",
                             request.pop());
    }
    if (request.has_clear()) {
      session.snapshot = std::make_shared<Snapshot>();
      session.transcript = {};
      session.file.reset();
    } else if (request.has_ttl_seconds()) {
      session.ttl_seconds = request.ttl_seconds();
    } else {
      return InvalidArgument("the request has no edit");
    }
    return absl::OkStatus();
  }

  const GenerateContext context_;
  SessionFleet& fleet_;
  Sessions& sessions_;
  SessionTable& table_;
};

class SessionService final : public v1::SessionService::CallbackService {
 public:
  SessionService(const GenerateContext& context, SessionFleet& fleet)
      : handlers_(context, fleet), gate_(context.gate), threads_(context.session_work) {}

 private:
#define KVRELAY_UNARY(name)                                                                   \
  grpc::ServerUnaryReactor* name(Context* context, const v1::name##Request* request,          \
                                 v1::name##Response* response) override {                     \
    return ReplyAfter(gate_, CallGate::kClient, *context, threads_,                           \
                      [this, request, response](const Caller& caller, const Cancel& cancel) { \
                        return handlers_.Handle(*request, *response, caller, cancel);         \
                      });                                                                     \
  }
  KVRELAY_UNARY(CreateSession)
  KVRELAY_UNARY(GetSession)
  KVRELAY_UNARY(ListSessions)
  KVRELAY_UNARY(AppendToSession)
  KVRELAY_UNARY(ForkSession)
  KVRELAY_UNARY(EditSession)
  KVRELAY_UNARY(DeleteSession)
#undef KVRELAY_UNARY

  ExportReactor* ExportSessions(Context* context,
                                const v1::ExportSessionsRequest* request) override {
    return ExportCall::Start(
        gate_, CallGate::kClient, *context, threads_,
        [this, request](ExportCall& call) { return handlers_.Export(*request, call); });
  }

  ImportReactor* ImportSessions(Context* context, v1::ImportSessionsResponse* response) override {
    return ImportCall::Start(
        gate_, CallGate::kClient, *context, threads_,
        [this, response](ImportCall& call) { return handlers_.Import(call, *response); });
  }

  const Handlers handlers_;
  const CallGate& gate_;
  WorkQueue& threads_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateSessionService(const GenerateContext& context,
                                                    SessionFleet& fleet) {
  return std::make_unique<SessionService>(context, fleet);
}

}  // namespace kvrelay
