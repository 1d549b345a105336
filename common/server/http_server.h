#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>

#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <string>

#include "common/base/clock.h"
#include "common/net/address.h"

struct ssl_ctx_st;

namespace kvrelay {

using HttpHeaders = std::map<std::string, std::string>;

struct HttpRequest {
  std::string method;  // HEAD appears as GET.
  std::string path;    // In the normal form that ParseRequestTarget() gives.
  std::string query;   // As it was sent, without the "?". ParseQuery() reads it.
  // Names are in lower case. For an absolute-form target, "host" is the target's.
  HttpHeaders headers;
  std::string body;

  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  HttpHeaders headers;
};

// Why a request failed, before a protocol has given that its JSON.
struct HttpFailure {
  int status = 500;
  std::string message;
  std::string param;  // The field at fault, or empty.
  std::string code;   // The kind of fault, or empty.
  HttpHeaders headers;
};

// Returns the JSON in which one protocol reports a failure.
using ErrorShape = std::string (*)(const HttpFailure&);
// Returns the shape that the sender of a request expects, or null for the default one.
using ErrorShapeFinder = ErrorShape (*)(const HttpRequest&);

// One request and its answer. Thread-safe, and no call blocks. It must not outlive its server.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  virtual const HttpRequest& request() const = 0;
  // Fires when the client has closed its side, or has fallen too far behind.
  virtual std::stop_token hung_up() const = 0;

  // An answer is one Reply(), or a Begin() with the start of its body, any Write()s and an End().
  virtual void Reply(HttpResponse response) = 0;
  virtual void Begin(HttpResponse response) = 0;
  virtual void Write(std::string bytes) = 0;
  virtual void End() = 0;
  // Takes the place of End(). It breaks the connection, so that the client sees that the body is
  // incomplete.
  virtual void Abort() = 0;

  // Runs `task` on the server's thread, after those that were posted before.
  virtual void Post(absl::AnyInvocable<void()> task) = 0;
  // Runs `task` on the server's thread after `delay`, unless the answer has ended by then or a
  // later call has replaced the task. A task that will not run is destroyed at once.
  virtual void PostAfter(Duration delay, absl::AnyInvocable<void()> task) = 0;
  // Runs `task` on the server's thread once all earlier writes have reached the socket, or the
  // connection has broken. This lets a handler produce a large answer only as fast as the client
  // reads.
  virtual void WhenSent(absl::AnyInvocable<void()> task) = 0;
};

struct HttpOptions {
  // How long a connection may stay without a request. A proxy must be the one to close it, or a
  // request that it sends at that moment fails; Envoy, the slowest, does so after an hour.
  Duration idle_timeout = std::chrono::minutes(65);
  // If set, connections use TLS, and this returns OpenSSL's context for each new one.
  std::function<std::shared_ptr<ssl_ctx_st>()> tls;
  // If set, this returns headers to add to every answer, including the server's own errors.
  std::function<HttpHeaders(const HttpRequest&)> common_headers;
  // Shapes the server's own errors.
  ErrorShapeFinder error_shape = nullptr;
  // The part of the process's limit on open files that connections may take. Near it, each new
  // connection displaces the one that has waited longest for a request.
  double descriptor_share = 1.0 / 3;
};

// An asynchronous HTTP/1.1 server, on one thread of its own.
class HttpServer {
 public:
  static constexpr int kMaxBodyBytes = 16 << 20;

  // Runs on the server's thread, so it must not block.
  using Handler = std::function<void(const std::shared_ptr<HttpExchange>&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Handler handler,
                                                           HttpOptions options = {});

  // Waits briefly for answers that are under way, and then closes every connection.
  virtual ~HttpServer() = default;

  // Makes each later answer close its connection, so that the client's next request finds another
  // server.
  virtual void StopKeepingAlive() = 0;
  // Like StopKeepingAlive(), but also closes existing keep-alive connections as each becomes idle.
  virtual void CloseKeptConnections() = 0;

  // Whether a new connection would be turned away.
  virtual bool IsFull() const = 0;

  // The address that it listens on, with the port that was picked if 0 was asked for.
  virtual const Address& address() const = 0;
};

}  // namespace kvrelay
