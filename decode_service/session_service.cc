#include "decode_service/session_service.h"

#include <algorithm>

#include "common/base/refusals.h"
#include "common/rpc/blocking_call.h"
#include "common/rpc/convert.h"
#include "common/rpc/grpc_setup.h"
#include "common/rpc/state_proto.h"
#include "decode_service/fleet/session_fleet.h"
#include "decode_service/generation_proto.h"
#include "decode_service/session_proto.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_import.h"
#include "decode_service/turn.h"
#include "kvrelay/v1/session.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;
using Cancel = std::stop_token;
using ExportReactor = grpc::ServerWriteReactor<v1::ExportSessionsResponse>;
using ExportCall =
    BlockingCall<ExportReactor, v1::ExportSessionsRequest, v1::ExportSessionsResponse>;
using ImportReactor = grpc::ServerReadReactor<v1::ImportSessionsRequest>;
using ImportCall =
    BlockingCall<ImportReactor, v1::ImportSessionsRequest, v1::ImportSessionsResponse>;

template <typename Request>
std::optional<double> TtlOf(const Request& request) {
  return request.has_ttl_seconds() ? std::optional(request.ttl_seconds()) : std::nullopt;
}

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

// Pages are held while a state dict streams, so its caller must keep it moving: each message may
// take the stall timeout, less what the earlier ones took beyond a slow link's time.
class Pace {
 public:
  explicit Pace(Duration stall_timeout) : limit_(stall_timeout), patience_(stall_timeout) {}

  // Runs `transfer` with the patience that is left. It moves `message`.
  template <typename Transfer, typename Message>
  auto Keep(const Message& message, Transfer transfer) {
    constexpr double kMinBytesPerSecond = 64 << 10;
    const TimePoint start = Clock::now();
    auto result = transfer(patience_);
    const Duration earned = FromSeconds(std::ssize(message.chunk().payload()) / kMinBytesPerSecond);
    patience_ = std::clamp(patience_ + earned - (Clock::now() - start), Duration(), limit_);
    return result;
  }

 private:
  const Duration limit_;
  Duration patience_;
};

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
    return Describe(
        Add(sessions_.Blank(request.name(), TtlOf(request), caller.tenant), caller, cancel),
        response);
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
    return Describe(turn->Commit(*result.kept, "", cancel), response);
  }

  absl::Status Handle(const v1::ForkSessionRequest& request, v1::ForkSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const SessionPtr parent,
                             table_.Find({request.session_id(), caller.tenant}, cancel));

    Session fork = *parent;
    fork.name = request.name();
    fork.ttl_seconds = TtlOf(request).value_or(parent->ttl_seconds);
    KVRELAY_RETURN_IF_ERROR(sessions_.Truncate(
        fork, request.has_length() ? request.length() : parent->snapshot->size()));
    return Describe(Add(std::move(fork), caller, cancel), response);
  }

  absl::Status Handle(const v1::EditSessionRequest& request, v1::EditSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(Sessions::Claim claim,
                             table_.Acquire({request.session_id(), caller.tenant}, cancel));
    Session next = claim.session();
    if (next.HasChange(caller.idempotency_key)) return Describe(table_.Find(next.key()), response);
    next.NoteChange(caller.idempotency_key);
    KVRELAY_RETURN_IF_ERROR(Edit(request, next, cancel));
    if (cancel.stop_requested()) return CallerCancelled();
    return Describe(claim.Commit(std::move(next)), response);
  }

  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse&,
                      const Caller& caller, const Cancel& cancel) const {
    const SessionKey key{request.session_id(), caller.tenant};
    absl::StatusOr<Sessions::Claim> claim = table_.Acquire(key, cancel);
    if (!claim.ok()) {
      const bool is_stranded = absl::IsUnavailable(claim.status()) && !request.only_if_empty() &&
                               fleet_.DropStranded(key, cancel);
      return is_stranded ? absl::OkStatus() : claim.status();
    }
    if (request.only_if_empty() && claim->session().snapshot->size() > 0) {
      return absl::FailedPreconditionError("the session is not empty");
    }
    return claim->Remove();
  }

  absl::Status Export(const v1::ExportSessionsRequest& request, ExportCall& call) const {
    ExportFormat format{request.dense()};
    if (request.page_size() != 0) format.page_size = request.page_size();
    if (request.dtype() != v1::D_TYPE_UNSPECIFIED) {
      KVRELAY_ASSIGN_OR_RETURN(format.dtype, FromProto(request.dtype()));
    }
    KVRELAY_ASSIGN_OR_RETURN(
        const SessionExport source,
        SessionExport::Begin(sessions_,
                             {request.session_ids().begin(), request.session_ids().end()}, format,
                             call.caller().tenant, call.cancelled()));
    v1::ExportSessionsResponse message;
    *message.mutable_manifest() = kvrelay::ToProto(source.manifest());
    // An import's first message must hold it too, beside the names.
    if (message.ByteSizeLong() > kMaxMessageBytes - (1 << 20)) {
      return InvalidArgument("these sessions' tokens and messages are too many for one export");
    }
    KVRELAY_RETURN_IF_ERROR(call.Write(message, context_.stall_timeout));
    Pace pace(context_.stall_timeout);
    const auto send = [&] {
      return pace.Keep(message, [&](Duration patience) { return call.Write(message, patience); });
    };
    return source.Read(AsChunks(message, geometry().num_heads, send), call.cancelled());
  }

  absl::Status Import(ImportCall& call, v1::ImportSessionsResponse& response) const {
    v1::ImportSessionsRequest message;
    KVRELAY_RETURN_IF_ERROR(call.Read(message, context_.stall_timeout).status());
    if (!message.has_open()) return InvalidArgument("an import must begin with `open`");
    const v1::ImportOpen& open = message.open();
    KVRELAY_ASSIGN_OR_RETURN(StateManifest manifest, FromProto(open.manifest()));
    const ImportTarget target{{open.names().begin(), open.names().end()},
                              open.session_id(),
                              open.trust_geometry(),
                              TtlOf(open),
                              call.caller().tenant};
    for (const std::string& name : target.names) {
      KVRELAY_ASSIGN_OR_RETURN(const auto namesake,
                               fleet_.FindByName(target.tenant, name, call.cancelled()));
      if (namesake) return NameTaken(name);
    }
    KVRELAY_ASSIGN_OR_RETURN(
        const std::unique_ptr<SessionImport> import,
        SessionImport::Begin(sessions_, std::move(manifest), target, call.cancelled()));
    Pace pace(context_.stall_timeout);
    const auto read = [&](Duration patience) { return call.Read(message, patience); };
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool has_more, pace.Keep(message, read));
      if (!has_more) break;
      const v1::KvChunk& chunk = message.chunk();
      KVRELAY_RETURN_IF_ERROR(VerifyChunk(chunk, geometry().num_heads));
      KVRELAY_RETURN_IF_ERROR(import->Write(chunk.layer(), chunk.first_position(),
                                            chunk.num_tokens(), chunk.payload()));
    }
    KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> imported,
                             import->Finish(call.cancelled()));
    *response.mutable_sessions() = kvrelay::Describe(sessions_, imported).sessions();
    return absl::OkStatus();
  }

 private:
  using EditRequest = v1::EditSessionRequest;

  const KvGeometry& geometry() const { return sessions_.engine().geometry(); }

  // A retry of a call that gave a name gets the session that its first try made.
  absl::StatusOr<SessionPtr> Add(Session session, const Caller& caller,
                                 const Cancel& cancel) const {
    KVRELAY_ASSIGN_OR_RETURN(const auto namesake,
                             fleet_.FindByName(caller.tenant, session.name, cancel));
    if (!namesake) {
      session.change_keys.clear();
      session.NoteChange(caller.idempotency_key);
      return table_.Add(std::move(session));
    }
    // Looking into one that has been in use would take it over for nothing.
    if (namesake->changed_unix_ms() != namesake->created_unix_ms()) return NameTaken(session.name);
    KVRELAY_ASSIGN_OR_RETURN(SessionPtr made, table_.Find({namesake->id(), caller.tenant}, cancel));
    if (made->HasChange(caller.idempotency_key)) return made;
    return NameTaken(session.name);
  }

  template <typename Response>
  absl::Status Describe(const absl::StatusOr<SessionPtr>& session, Response& response) const {
    KVRELAY_RETURN_IF_ERROR(session.status());
    *response.mutable_session() = kvrelay::Describe(sessions_, *session);
    return absl::OkStatus();
  }

  absl::Status Edit(const EditRequest& request, Session& session, const Cancel& cancel) const {
    if (!v1::PositionMode_IsValid(request.positions())) {
      return InvalidArgument("positions must be KEEP or COMPACT, not ", request.positions());
    }
    const int size = session.snapshot->size();
    const bool compacts = request.positions() == v1::POSITION_MODE_COMPACT;
    const auto apply = [&](const absl::StatusOr<KvEdit>& edit) {
      return edit.ok() ? sessions_.Edit(session, *edit, cancel) : edit.status();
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
    if (request.has_truncate()) return sessions_.Truncate(session, request.truncate());
    if (request.has_pop()) {
      if (request.pop() >= 0 && request.pop() <= size)
        return sessions_.Truncate(session, size - request.pop());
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
