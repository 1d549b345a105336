// What a protocol gives the router, and what its routes get in return.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/caller.h"
#include "common/server/http_server.h"
#include "decode_service/http/served_model.h"

namespace kvrelay {
class Serving;
class SessionFleet;
class Sessions;
class WorkerList;
}  // namespace kvrelay

namespace kvrelay::http {

class Fields;

// A request that the gate has admitted. The gate counts it as open while any copy exists.
struct ApiRequest {
  std::shared_ptr<HttpExchange> exchange;
  Caller caller;
  TimePoint arrival;
  std::vector<std::string> path_params;  // Decoded, in the order of the route's path.
  ErrorShape error_shape = nullptr;

  void ReplyJson(std::string json) const;
  void Fail(HttpFailure failure) const;
};

// Like FailureOf(), but it also knows the code for a prompt that is too long.
HttpFailure ApiFailureOf(const absl::Status& status, std::string_view param = "");

// Where a route's handler runs.
enum class RouteThread {
  kServer,    // It neither blocks nor computes.
  kText,      // It computes, and waits for nothing.
  kSession,   // It may wait for the engine, the disk or a peer. Its caller has the Idempotency-Key.
  kResponse,  // It may wait too, but takes no thread from calls on sessions.
};

struct Route {
  // A handler that returns OK has answered, or will. For an error, the router answers, and names
  // the field of `body` that the message mentions first.
  using Handler = std::function<absl::Status(const ApiRequest& request, Fields& body)>;

  std::string_view method;
  // A segment such as "{id}" matches any one segment, and "{name...}" all that are left.
  std::string_view path;
  RouteThread thread;
  Handler handler;
  // The router parses the body as a JSON object, where an empty body counts as {}, and checks its
  // `model`. With this set, or on the server's thread, the handler gets {} and may read the bytes.
  bool takes_bytes = false;
};

// The parts of the worker that routes use. They outlive every handler, but only what `serving`
// shares may be used by a reply that is still being sent.
struct ApiContext {
  Serving& serving;
  Sessions& sessions;
  SessionFleet& fleet;
  WorkerList& workers;
  ServedModel model;
  Duration stall_timeout;
};

struct Protocol {
  // The context outlives the routes.
  std::vector<Route> (*make_routes)(const ApiContext& context);
  // Null for OpenAI's shape.
  ErrorShape error_shape = nullptr;
  // Errors at this path and below it have that shape even if they arise before a route is chosen.
  std::string_view root;
};

}  // namespace kvrelay::http
