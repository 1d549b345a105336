#include "decode_service/grpc/session_calls.h"

#include <optional>

#include "common/base/status.h"
#include "common/net/convert.h"
#include "common/net/state_proto.h"
#include "decode_service/grpc/chat_proto.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/migration/session_fleet.h"
#include "decode_service/migration/session_messages.h"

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
    *response.add_messages() = ToProto(*message.text);
  }
}

template <typename Response>
absl::Status SetSession(const Sessions& sessions, const absl::StatusOr<SessionPtr>& session,
                        Response& response) {
  KVRELAY_RETURN_IF_ERROR(session.status());
  *response.mutable_session() = Describe(sessions, *session);
  return absl::OkStatus();
}

}  // namespace

absl::Status SessionCalls::Handle(const v1::CreateSessionRequest& request,
                                  v1::CreateSessionResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  return SetSession(sessions_, api_.Create(caller, NewSessionOf(request), cancel), response);
}

absl::Status SessionCalls::Handle(const v1::GetSessionRequest& request,
                                  v1::GetSessionResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(const SessionPtr session,
                           api_.Get(caller, request.session_id(), cancel));
  if (request.with_contents()) AddContents(*session, response);
  return SetSession(sessions_, session, response);
}

absl::Status SessionCalls::Handle(const v1::ListSessionsRequest& request,
                                  v1::ListSessionsResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(response, fleet_.List(caller.tenant, request.name(), cancel));
  return absl::OkStatus();
}

absl::Status SessionCalls::Handle(const v1::AppendToSessionRequest& request,
                                  v1::AppendToSessionResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(const GenerateRequest turn, FromProto(request));
  KVRELAY_ASSIGN_OR_RETURN(const AppendResult result, api_.Append(caller, turn, cancel));
  if (result.usage) *response.mutable_usage() = ToProto(*result.usage);
  return SetSession(sessions_, result.session, response);
}

absl::Status SessionCalls::Handle(const v1::ForkSessionRequest& request,
                                  v1::ForkSessionResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  std::optional<int> length;
  if (request.has_length()) length = request.length();
  return SetSession(sessions_,
                    api_.Fork(caller, request.session_id(), length, NewSessionOf(request), cancel),
                    response);
}

absl::Status SessionCalls::Handle(const v1::EditSessionRequest& request,
                                  v1::EditSessionResponse& response, const Caller& caller,
                                  const Cancel& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(const SessionEdit edit, EditOf(request));
  return SetSession(sessions_, api_.Edit(caller, request.session_id(), edit, cancel), response);
}

absl::Status SessionCalls::Handle(const v1::DeleteSessionRequest& request,
                                  v1::DeleteSessionResponse&, const Caller& caller,
                                  const Cancel& cancel) const {
  return api_.Delete(caller, request.session_id(), request.only_if_empty(), cancel);
}

v1::ImportSessionsResponse SessionCalls::DescribeImport(
    std::span<const SessionPtr> imported) const {
  v1::ImportSessionsResponse response;
  *response.mutable_sessions() = Describe(sessions_, imported).sessions();
  return response;
}

absl::StatusOr<ExportFormat> ExportFormatOf(const v1::ExportSessionsRequest& request) {
  ExportFormat format{request.dense()};
  if (request.page_size() != 0) format.page_size = request.page_size();
  if (request.dtype() != v1::D_TYPE_UNSPECIFIED) {
    KVRELAY_ASSIGN_OR_RETURN(format.dtype, FromProto(request.dtype()));
  }
  return format;
}

ImportTarget ImportTargetOf(const v1::ImportOpen& open) {
  ImportTarget target{.names = {open.names().begin(), open.names().end()},
                      .session_id = open.session_id(),
                      .trusts_geometry = open.trust_geometry(),
                      .replaces = open.replace()};
  if (open.has_ttl_seconds()) target.ttl_seconds = open.ttl_seconds();
  return target;
}

}  // namespace kvrelay
