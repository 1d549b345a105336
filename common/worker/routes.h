#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/server/http_server.h"
#include "common/worker/worker.h"

namespace kvrelay {

// A worker's HTTP listeners. They start before the model loads, so that probes can tell a slow
// worker from a dead one. Only one thread may call its methods.
class Routes {
 public:
  // The arguments must outlive it. The last two are as in WorkerProgram.
  Routes(const WorkerOptions& options, const Security& security, ErrorShapeFinder error_shape,
         const std::optional<HttpResponse>& page)
      : options_(options), security_(security), error_shape_(error_shape), page_(page) {}

  // Listens on --http and --admin, and returns the address of the first.
  absl::StatusOr<Address> Listen();

  // Sets the worker that answers requests, which is null while it starts or stops.
  void set_worker(const Worker* worker);
  void ForEachServer(void (HttpServer::*method)());

 private:
  struct Port {
    Address address;
    std::string_view flag;     // The flag that an error tells the user to change.
    bool serves_role = false;  // Whether it serves more than probes and metrics.
    bool has_tls = false;
    bool checks_host = false;
  };

  absl::StatusOr<Address> Open(Port port, double descriptor_share);
  // Answers a CORS preflight, or refuses a web page that may not call the worker. Returns nullopt
  // for every other request.
  std::optional<HttpResponse> Screen(const HttpRequest& request, const Port& port) const;
  void Route(const std::shared_ptr<HttpExchange>& exchange, const Port& port);
  // Runs the probe at `path`, or returns nullopt if there is none. The caller must hold `mutex_`.
  std::optional<absl::Status> Probe(const std::string& path) const;

  const WorkerOptions& options_;
  const Security& security_;
  const ErrorShapeFinder error_shape_;
  const std::optional<HttpResponse>& page_;
  std::mutex mutex_;
  const Worker* worker_ = nullptr;
  std::vector<std::unique_ptr<HttpServer>> servers_;  // The server for --http is the last.
};

}  // namespace kvrelay
