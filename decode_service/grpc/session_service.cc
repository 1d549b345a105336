#include "decode_service/grpc/session_service.h"

#include <optional>
#include <vector>

#include "common/base/status.h"
#include "common/net/state_proto.h"
#include "common/server/blocking_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/grpc/session_transfer.h"
#include "decode_service/migration/session_fleet.h"
#include "decode_service/migration/session_messages.h"
#include "kvrelay/v1/session.grpc.pb.h"

namespace kvrelay {
namespace {

template <typename Proto>
NewSession NewSessionOf(const Proto& proto) {
  NewSession options{proto.name()};
  if (proto.has_ttl_seconds()) options.ttl_seconds = proto.ttl_seconds();
  return options;
}

absl::StatusOr<SessionEdit> EditOf(const v1::EditSessionRequest& proto) {
  if (!v1::PositionMode_IsValid(proto.positions())) {
    return InvalidArgument("positions must be KEEP or COMPACT, not ", proto.positions());
  }
  SessionEdit edit{.compacts = proto.positions() == v1::POSITION_MODE_COMPACT};
  if (proto.has_pop()) edit.change = SessionEdit::Pop{proto.pop()};
  if (proto.has_truncate()) edit.change = SessionEdit::Truncate{proto.truncate()};
  if (proto.has_remove()) {
    edit.change = SessionEdit::Remove{{proto.remove().start(), proto.remove().stop()}};
  }
  if (proto.has_gather()) {
    const auto& indices = proto.gather().indices();
    edit.change = SessionEdit::Gather{{indices.begin(), indices.end()}, proto.gather().offset()};
  }
  if (proto.has_window()) edit.change = FromProto(proto.window());
  if (proto.has_clear()) edit.change = SessionEdit::Clear{};
  if (proto.has_ttl_seconds()) edit.change = SessionEdit::SetTtl{proto.ttl_seconds()};
  return edit;
}

void AddContents(const Session& session, v1::GetSessionResponse& response) {
  const Snapshot& snapshot = *session.snapshot;
  response.mutable_token_ids()->Add(snapshot.tokens.begin(), snapshot.tokens.end());
  AddRuns(snapshot.provenance.positions.Runs(snapshot.size()), *response.mutable_positions());
  for (const Transcript::Message& message : session.transcript.messages) {
    v1::ChatMessage& added = *response.add_messages();
    added.set_role(message.text->role);
    added.set_content(message.text->content);
  }
}

// Each call gets a thread of its own, on which its handler may block.
class SessionService final : public v1::SessionService::CallbackService {
 public:
  SessionService(Serving& serving, const Sessions& sessions, SessionFleet& fleet,
                 const RoleContext& context)
      : api_(serving.sessions()),
        threads_(serving.session_threads()),
        sessions_(sessions),
        fleet_(fleet),
        gate_(context.gate),
        stall_timeout_(context.options.stall_timeout) {}

 private:
  using Context = grpc::CallbackServerContext;
  using Cancel = std::stop_token;

#define KVRELAY_UNARY(name)                                                                   \
  grpc::ServerUnaryReactor* name(Context* context, const v1::name##Request* request,          \
                                 v1::name##Response* response) override {                     \
    return ReplyAfter(gate_, CallGate::kClient, *context, threads_,                           \
                      [this, request, response](const Caller& caller, const Cancel& cancel) { \
                        return Handle(*request, *response, caller, cancel);                   \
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
    return ExportCall::Start(gate_, CallGate::kClient, *context, threads_,
                             [this, request](ExportCall& call) {
                               return ServeExport(api_, *request, call, stall_timeout_);
                             });
  }

  ImportReactor* ImportSessions(Context* context, v1::ImportSessionsResponse* response) override {
    const auto handler = [this, response](ImportCall& call) -> absl::Status {
      KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> imported,
                               ServeImport(api_, call, stall_timeout_));
      *response->mutable_sessions() = Describe(sessions_, imported).sessions();
      return absl::OkStatus();
    };
    return ImportCall::Start(gate_, CallGate::kClient, *context, threads_, handler);
  }

  absl::Status Handle(const v1::CreateSessionRequest& request, v1::CreateSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    return SetSession(api_.Create(caller, NewSessionOf(request), cancel), response);
  }

  absl::Status Handle(const v1::GetSessionRequest& request, v1::GetSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const SessionPtr session,
                             api_.Get(caller, request.session_id(), cancel));
    if (request.with_contents()) AddContents(*session, response);
    return SetSession(session, response);
  }

  absl::Status Handle(const v1::ListSessionsRequest& request, v1::ListSessionsResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(response, fleet_.List(caller.tenant, request.name(), cancel));
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::AppendToSessionRequest& request,
                      v1::AppendToSessionResponse& response, const Caller& caller,
                      const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const AppendResult result,
                             api_.Append(caller, FromProto(request), cancel));
    if (result.usage) *response.mutable_usage() = ToProto(*result.usage);
    return SetSession(result.session, response);
  }

  absl::Status Handle(const v1::ForkSessionRequest& request, v1::ForkSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    std::optional<int> length;
    if (request.has_length()) length = request.length();
    return SetSession(
        api_.Fork(caller, request.session_id(), length, NewSessionOf(request), cancel), response);
  }

  absl::Status Handle(const v1::EditSessionRequest& request, v1::EditSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const SessionEdit edit, EditOf(request));
    return SetSession(api_.Edit(caller, request.session_id(), edit, cancel), response);
  }

  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse&,
                      const Caller& caller, const Cancel& cancel) const {
    return api_.Delete(caller, request.session_id(), request.only_if_empty(), cancel);
  }

  template <typename Response>
  absl::Status SetSession(const absl::StatusOr<SessionPtr>& session, Response& response) const {
    KVRELAY_RETURN_IF_ERROR(session.status());
    *response.mutable_session() = Describe(sessions_, *session);
    return absl::OkStatus();
  }

  const SessionApi& api_;
  WorkQueue& threads_;
  const Sessions& sessions_;
  SessionFleet& fleet_;
  const CallGate& gate_;
  const Duration stall_timeout_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateSessionService(Serving& serving, const Sessions& sessions,
                                                    SessionFleet& fleet,
                                                    const RoleContext& context) {
  return std::make_unique<SessionService>(serving, sessions, fleet, context);
}

}  // namespace kvrelay
