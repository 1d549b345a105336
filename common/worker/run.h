#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/model_files.h"
#include "common/server/http_server.h"
#include "common/worker/options.h"
#include "common/worker/worker.h"
#include "kernels/backend.h"

namespace kvrelay {

// The services that answer on the gRPC port while the model loads, for callers that cannot wait.
class StandIn {
 public:
  virtual ~StandIn() = default;
  // Calls of any other service get UNAVAILABLE, and health checks fail.
  virtual std::vector<NamedService> services() = 0;
};

struct WorkerProgram {
  std::string name;
  std::function<absl::StatusOr<std::unique_ptr<Backend>>(const WorkerOptions&)> create_backend;
  // Loads what the role needs from the model's files, before the slower weights.
  std::function<absl::StatusOr<RoleFactory>(const ModelFiles& files)> load_role;

  // Who calls the role, which decides the keys that it needs in order to listen beyond loopback.
  bool serves_clients = false;
  bool serves_workers = true;

  // Optional. Creates the stand-in before anything is downloaded; it is destroyed once the role
  // serves. Without one, the gRPC port refuses connections until then. The gate admits only
  // CallGate::kPeer, and outlives the stand-in.
  std::function<absl::StatusOr<std::unique_ptr<StandIn>>(const CallGate&)> stand_in;

  // Optional. Shapes the HTTP errors that arise before the role sees a request.
  ErrorShapeFinder error_shape = nullptr;
  // The answer to GET / on --http, in place of the health probe's text.
  std::optional<HttpResponse> page;
};

// Runs a worker process: fetches and loads the model, prints the ready line to standard output, and
// serves until SIGINT, or until it has drained after SIGTERM. Returns the exit code.
int RunWorker(const WorkerProgram& program, const WorkerOptions& options);

}  // namespace kvrelay
