#include "common/worker/routes.h"

#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/server/http_errors.h"
#include "common/server/origins.h"

namespace kvrelay {
namespace {

// With the gRPC port's third, these leave a quarter of the descriptors for files and for calls to
// other workers.
constexpr double kHttpDescriptorShare = 1.0 / 3;
constexpr double kAdminDescriptorShare = 1.0 / 12;

absl::Status NoWorker() { return absl::UnavailableError("the worker is starting or stopping"); }

}  // namespace

absl::StatusOr<Address> Routes::Listen() {
  if (options_.admin) {
    KVRELAY_ASSIGN_OR_RETURN(const Address admin,
                             Open({*options_.admin, "--admin"}, kAdminDescriptorShare));
    LogInfo("health and metrics are also on ", admin.ToString());
  }
  return Open({.address = options_.HttpAddress(),
               .flag = options_.http ? "--http" : "--listen, or set --http",
               .serves_role = true,
               .has_tls = security_.tls != nullptr},
              kHttpDescriptorShare);
}

absl::StatusOr<Address> Routes::Open(Port port, double descriptor_share) {
  // The Host header is checked only on plain loopback. Beyond loopback a worker has names that it
  // cannot know, and with TLS the browser has already checked the name against the certificate.
  port.checks_host = !port.has_tls && IsLoopback(port.address);
  HttpOptions http{.idle_timeout = options_.http_idle_timeout,
                   .error_shape = error_shape_,
                   .descriptor_share = descriptor_share};
  http.common_headers = [this](const HttpRequest& request) {
    return options_.allowed_origins.CorsHeaders(request);
  };
  if (port.has_tls) http.tls = [tls = security_.tls] { return tls->Get()->context; };
  auto server = HttpServer::Start(
      port.address, [this, port](const auto& exchange) { Route(exchange, port); }, std::move(http));
  if (!server.ok())
    return Error(server.status().code(), server.status().message(), "; change ", port.flag);
  return servers_.emplace_back(*std::move(server))->address();
}

void Routes::set_worker(const Worker* worker) {
  const std::lock_guard lock(mutex_);
  worker_ = worker;
}

void Routes::ForEachServer(void (HttpServer::*method)()) {
  for (const std::unique_ptr<HttpServer>& server : servers_) (*server.*method)();
}

std::optional<HttpResponse> Routes::Screen(const HttpRequest& request, const Port& port) const {
  const AllowedOrigins& origins = options_.allowed_origins;
  // A page that uses DNS rebinding has no API key, so a caller with a key may use any host name.
  const std::optional<std::string> key =
      PresentedKey([&](const char* name) { return request.Header(name); });
  const bool has_key = key && security_.api_keys && security_.api_keys->Find(*key);
  absl::Status status = origins.CheckOrigin(request, port.has_tls, has_key);
  if (port.checks_host && !has_key) status.Update(origins.CheckHost(request, port.address.host));
  if (!status.ok()) return HttpError({403, MessageOf(status)}, error_shape_, request);
  if (request.method == "OPTIONS" && request.path == "*") return HttpResponse{};
  return AnswerPreflight(request);
}

std::optional<absl::Status> Routes::Probe(const std::string& path) const {
  if (path == "/live") return worker_ ? worker_->Liveness() : absl::OkStatus();
  // Cloud load balancers check "/" unless they are told otherwise.
  if (path == "/health" || path == "/") return worker_ ? worker_->Health() : NoWorker();
  if (path != "/ready") return std::nullopt;
  if (!worker_) return NoWorker();
  if (servers_.back()->IsFull())
    return absl::UnavailableError("--http has its most connections (ulimit -n)");
  return worker_->Readiness();
}

void Routes::Route(const std::shared_ptr<HttpExchange>& exchange, const Port& port) {
  const HttpRequest& request = exchange->request();
  if (std::optional<HttpResponse> answer = Screen(request, port))
    return exchange->Reply(*std::move(answer));
  const auto fail = [&](HttpFailure failure) {
    exchange->Reply(HttpError(std::move(failure), error_shape_, request));
  };
  const std::lock_guard lock(mutex_);
  const std::optional<absl::Status> verdict = Probe(request.path);
  if (!verdict && !worker_) return fail(FailureOf(NoWorker()));
  if (!verdict && request.path != "/metrics") {
    if (port.serves_role && worker_->ServeHttp(exchange)) return;
    return fail({404, Cat("nothing is served at ", request.path, " on this port")});
  }
  if (request.method != "GET") return fail(WrongMethod("GET"));
  if (!verdict)
    return exchange->Reply({200, worker_->Metrics(), "text/plain; version=0.0.4; charset=utf-8"});
  if (request.path == "/" && port.serves_role && page_) {
    // A load balancer reads the status. A browser shows the page anyway, and that waits for the
    // worker.
    HttpResponse page = *page_;
    if (!verdict->ok()) page.status = FailureOf(*verdict).status;
    return exchange->Reply(std::move(page));
  }
  if (!verdict->ok()) return fail(FailureOf(*verdict));
  exchange->Reply({200, "ok\n"});
}

}  // namespace kvrelay
