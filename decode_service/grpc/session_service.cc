#include "decode_service/grpc/session_service.h"

#include <vector>

#include "common/base/status.h"
#include "common/server/blocking_call.h"
#include "decode_service/grpc/session_calls.h"
#include "decode_service/grpc/session_transfer.h"
#include "kvrelay/v1/session.grpc.pb.h"

namespace kvrelay {
namespace {

// Each call gets a thread of its own, on which its handler may block.
class SessionService final : public v1::SessionService::CallbackService {
 public:
  SessionService(Serving& serving, const Sessions& sessions, SessionFleet& fleet,
                 const RoleContext& context)
      : api_(serving.sessions()),
        threads_(serving.session_threads()),
        calls_(api_, sessions, fleet),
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
                        return calls_.Handle(*request, *response, caller, cancel);            \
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
      *response = calls_.DescribeImport(imported);
      return absl::OkStatus();
    };
    return ImportCall::Start(gate_, CallGate::kClient, *context, threads_, handler);
  }

  const SessionApi& api_;
  WorkQueue& threads_;
  const SessionCalls calls_;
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
