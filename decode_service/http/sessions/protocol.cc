#include "decode_service/http/sessions/protocol.h"

#include <memory>

#include "common/base/status.h"
#include "decode_service/grpc/session_calls.h"
#include "decode_service/http/sessions/proto_json.h"
#include "decode_service/http/sessions/state_files.h"
#include "decode_service/http/sessions/turns.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::sessions {
namespace {

template <typename Input, typename Output>
Route::Handler Unary(const SessionCalls& calls) {
  return [calls](const ApiRequest& request, Fields& body) -> absl::Status {
    Input input;
    KVRELAY_RETURN_IF_ERROR(ReadMessage(request, body, input));
    Output output;
    KVRELAY_RETURN_IF_ERROR(
        calls.Handle(input, output, request.caller, request.exchange->hung_up()));
    return ReplyMessage(request, output);
  };
}

std::vector<Route> MakeRoutes(const ApiContext& context) {
  constexpr RouteThread kThread = RouteThread::kSession;
  const SessionCalls calls(context.serving.sessions(), context.sessions, context.fleet);
  const auto files = std::make_shared<StateFiles>(context, calls);
  const Route::Handler export_file = std::bind_front(&StateFiles::Export, files);
  return {{"POST", "/v1/sessions", kThread,
           Unary<v1::CreateSessionRequest, v1::CreateSessionResponse>(calls)},
          {"GET", "/v1/sessions", kThread,
           Unary<v1::ListSessionsRequest, v1::ListSessionsResponse>(calls)},
          {"GET", "/v1/sessions/{id}", kThread,
           Unary<v1::GetSessionRequest, v1::GetSessionResponse>(calls)},
          {"DELETE", "/v1/sessions/{id}", kThread,
           Unary<v1::DeleteSessionRequest, v1::DeleteSessionResponse>(calls)},
          {"POST", "/v1/sessions/{id}/append", kThread,
           Unary<v1::AppendToSessionRequest, v1::AppendToSessionResponse>(calls)},
          {"POST", "/v1/sessions/{id}/fork", kThread,
           Unary<v1::ForkSessionRequest, v1::ForkSessionResponse>(calls)},
          {"POST", "/v1/sessions/{id}/edit", kThread,
           Unary<v1::EditSessionRequest, v1::EditSessionResponse>(calls)},
          {"POST", "/v1/sessions/{id}/generate", kThread,
           std::bind_front(TakeTurn, std::cref(context.serving.inference()))},
          {"POST", "/v1/sessions/{id}/export", kThread, export_file},
          {"POST", "/v1/sessions/export", kThread, export_file},
          {"POST", "/v1/sessions/import", kThread, std::bind_front(&StateFiles::Import, files),
           /*takes_bytes=*/true}};
}

}  // namespace

Protocol Describe() { return {.make_routes = MakeRoutes}; }

}  // namespace kvrelay::http::sessions
