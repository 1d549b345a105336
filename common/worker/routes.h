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

// A worker's HTTP listeners. They are up before the model is, so that probes can tell slow from
// dead. One thread calls it.
class Routes {
 public:
  // The arguments must outlive it.
  Routes(const WorkerOptions& options, const Security& security)
      : options_(options), security_(security) {}

  // Listens on --http and --admin, and returns the address of the first.
  absl::StatusOr<Address> Listen();

  // Null while there is none.
  void set_worker(const Worker* worker);
  void ForEachServer(void (HttpServer::*method)());

 private:
  struct Port {
    Address address;
    std::string_view flag;     // names the address in an error
    bool serves_role = false;  // beyond the probes and the metrics
    bool has_tls = false;
    bool checks_host = false;
  };

  absl::StatusOr<Address> Open(Port port, double descriptor_share);
  // The answer to a preflight, or to a web page that may not call the worker.
  std::optional<HttpResponse> Screen(const HttpRequest& request, const Port& port) const;
  void Route(const std::shared_ptr<HttpExchange>& exchange, const Port& port);
  // Nullopt if `path` is not a probe's. It needs `mutex_`.
  std::optional<absl::Status> Probe(const std::string& path) const;

  const WorkerOptions& options_;
  const Security& security_;
  std::mutex mutex_;
  const Worker* worker_ = nullptr;
  std::vector<std::unique_ptr<HttpServer>> servers_;  // that of --http is the last
};

}  // namespace kvrelay
