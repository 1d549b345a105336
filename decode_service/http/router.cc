#include "decode_service/http/router.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <optional>
#include <set>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/net/error_text.h"
#include "common/server/http_errors.h"
#include "common/server/url.h"
#include "decode_service/http/fields.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http {
namespace {

// Returns the path's parameters, or nullopt if it does not fit the pattern.
std::optional<std::vector<std::string>> MatchPath(std::string_view pattern, std::string_view path) {
  std::vector<std::string> params;
  for (size_t open = pattern.find('{'); open != std::string_view::npos; open = pattern.find('{')) {
    if (!path.starts_with(pattern.substr(0, open))) return std::nullopt;
    path.remove_prefix(open);
    const std::string_view value = pattern.substr(open, pattern.find('}') - open).ends_with("...")
                                       ? path
                                       : path.substr(0, path.find('/'));
    if (value.empty()) return std::nullopt;
    params.push_back(PercentDecode(value));
    path.remove_prefix(value.size());
    pattern.remove_prefix(pattern.find('}') + 1);
  }
  if (path != pattern) return std::nullopt;
  return params;
}

// The first of the body's fields that the message names.
std::string ParamOf(const absl::Status& status, const OrderedJson& body) {
  const std::string message = ErrorText(MessageOf(status));
  for (const absl::string_view word : absl::StrSplit(message, absl::ByAnyChar(" .[:"))) {
    if (body.contains(Cat(word))) return Cat(word);
    if (word == "prompt" && body.contains("messages")) return "messages";
  }
  return "";
}

}  // namespace

Router::Router(std::span<const Protocol> protocols, ApiContext context, const CallGate& gate)
    : context_(std::move(context)), gate_(gate) {
  for (const Protocol& protocol : protocols) {
    for (Route& route : protocol.make_routes(context_)) {
      entries_.push_back({std::move(route), protocol.error_shape});
    }
  }
}

bool Router::Serve(const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& head = exchange->request();
  ApiRequest request{.exchange = exchange, .arrival = Clock::now()};
  const Route* route = nullptr;
  std::set<std::string> methods;
  for (const Entry& entry : entries_) {
    std::optional<std::vector<std::string>> params = MatchPath(entry.route.path, head.path);
    if (!params) continue;
    methods.emplace(entry.route.method);
    request.error_shape = entry.error_shape;
    if (entry.route.method != head.method) continue;
    route = &entry.route;
    request.path_params = *std::move(params);
    break;
  }
  if (methods.empty()) return false;

  absl::StatusOr<Caller> caller =
      gate_.Admit(CallGate::kClient, [&](const char* name) { return head.Header(name); });
  if (!caller.ok()) {
    request.Fail(FailureOf(caller.status()));
  } else if (!route) {
    request.Fail(WrongMethod(absl::StrJoin(methods, ", ")));
  } else {
    request.caller = *std::move(caller);
    const absl::Status status = Dispatch(*route, request);
    if (!status.ok()) request.Fail(FailureOf(status));
  }
  return true;
}

absl::Status Router::Dispatch(const Route& route, ApiRequest request) {
  if (route.thread == RouteThread::kServer) {
    Handle(route, request);
    return absl::OkStatus();
  }
  WorkQueue* threads = &context_.serving.text_threads();
  if (route.thread == RouteThread::kResponse) threads = &context_.serving.response_threads();
  if (route.thread == RouteThread::kSession) {
    threads = &context_.serving.session_threads();
    KVRELAY_RETURN_IF_ERROR(
        SetIdempotencyKey(request.exchange->request().Header("idempotency-key"), request.caller));
  }
  const Tenant tenant = request.caller.tenant;
  auto task = [this, &route, request = std::move(request)] { Handle(route, request); };
  return threads->Submit(std::move(task), tenant) ? absl::OkStatus() : TooManyCalls();
}

void Router::Handle(const Route& route, const ApiRequest& request) {
  if (request.exchange->hung_up().stop_requested()) {
    return request.Fail(FailureOf(absl::CancelledError("the client closed its side")));
  }
  const std::string& bytes = request.exchange->request().body;
  const bool is_json = !bytes.empty() && !route.takes_bytes && route.thread != RouteThread::kServer;
  const absl::StatusOr<OrderedJson> json =
      ParseOrderedJson(is_json ? std::string_view{bytes} : "{}");
  if (!json.ok()) return request.Fail(FailureOf(json.status()));
  Fields body(*json);
  absl::Status status = context_.model.Check(body.Text("model").value_or(""));
  if (status.ok()) status = route.handler(request, body);
  num_unknown_fields_ += body.num_unknown();
  if (!status.ok()) request.Fail(ApiFailureOf(status, ParamOf(status, *json)));
}

ErrorShape FindErrorShape(std::span<const Protocol> protocols, const std::string& path) {
  for (const Protocol& protocol : protocols) {
    if (!protocol.root.empty() && Cat(path, "/").starts_with(Cat(protocol.root, "/"))) {
      return protocol.error_shape;
    }
  }
  return nullptr;
}

}  // namespace kvrelay::http
