#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "common/engine/engine.h"
#include "common/net/grpc_setup.h"
#include "common/server/call_gate.h"
#include "common/server/grpc_server.h"
#include "common/server/http_server.h"
#include "common/worker/metrics.h"
#include "common/worker/options.h"
#include "common/worker/security.h"
#include "kernels/backend.h"

namespace kvrelay {

class CommunicatorPool;
class KvEventPublisher;
class PrefillServer;

// The services that make a worker a prefill or a decode worker. Its destructor waits for its
// transfers.
class Role {
 public:
  virtual ~Role() = default;
  virtual std::vector<NamedService> services() = 0;
  // Adds the role's own metrics. Thread-safe.
  virtual void AddMetrics(const EngineStats& stats, MetricsPage& page) const = 0;
  // Counts the calls that were refused for overload before they reached the engine. Thread-safe.
  virtual int64_t CountRefusedCalls() const = 0;
  // Starts answering an HTTP request, or returns false if the role has no such path. Must not
  // block.
  virtual bool ServeHttp(const std::shared_ptr<HttpExchange>& /*exchange*/) { return false; }
  // Called once the worker takes no more calls. Hands the role's sessions to its peers until that
  // is done or `stop` fires.
  virtual void Drain(const std::stop_token& /*stop*/) {}
  // Called just before the process ends. An error says what will be lost, and makes it exit with 1.
  virtual absl::Status CheckNothingIsLost() const { return absl::OkStatus(); }
};

// What a role is built on. All of it outlives the role.
struct RoleContext {
  Engine& engine;
  const WorkerOptions& options;
  const std::string& numerics_id;
  const std::string& boot_id;  // Differs with each start of the worker.
  const CallGate& gate;
  const Credentials& credentials;             // For calling other workers.
  CommunicatorPool* communicators = nullptr;  // Null if KV moves over gRPC alone.

  // Serves PrefillService from this worker's engine.
  std::unique_ptr<PrefillServer> CreatePrefillServer() const;
};

using RoleFactory = std::function<absl::StatusOr<std::unique_ptr<Role>>(const RoleContext&)>;

// A KV pool, an engine on a thread of its own, and a role served over gRPC. Thread-safe.
class Worker {
 public:
  // Returns once the worker is warmed up and listening. `backend` and the models must outlive it.
  // `port` is the listener for --listen, if that has been bound already.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(const WorkerOptions& options,
                                                       Backend& backend, Model& model,
                                                       const RoleFactory& make_role,
                                                       const Security& security = {},
                                                       Model* draft = nullptr,
                                                       std::shared_ptr<Listener> port = nullptr);
  // Ends open requests with UNAVAILABLE.
  ~Worker();

  const Address& address() const { return server_->address(); }
  EngineStats stats() const { return engine_.stats(); }

  // Fails with UNAVAILABLE if the engine has been in one step for --liveness-timeout.
  absl::Status Progress() const;

  // The three probes. Each fails with UNAVAILABLE, and also whenever the one above it fails.
  //
  // Liveness fails if only a restart will help. The destructor would then never return.
  absl::Status Liveness() const;
  // Health fails while the worker is draining.
  absl::Status Health() const;
  // Readiness fails while the queue is full or the gRPC port has no room for a connection.
  absl::Status Readiness() const;
  // Makes gRPC's health service agree with Health().
  void PublishHealth() const { server_->SetServing(Health().ok()); }

  // The first step of a drain: fails the health checks, but still serves the calls that arrive.
  void GoUnhealthy();
  // The second step, --drain-delay later: refuses new calls. Returns when the open ones have ended
  // and the role has drained, or shortly before --drain-timeout.
  void Drain();
  absl::Status CheckNothingIsLost() const { return role_->CheckNothingIsLost(); }

  void ReleaseMemory() { engine_.ReleaseMemory(); }

  std::string Metrics() const;
  bool ServeHttp(const std::shared_ptr<HttpExchange>& exchange) const {
    return role_->ServeHttp(exchange);
  }

 private:
  static absl::StatusOr<std::unique_ptr<Worker>> Build(const WorkerOptions& options,
                                                       Backend& backend, Model& model,
                                                       const RoleFactory& make_role,
                                                       const Security& security, Model* draft,
                                                       std::shared_ptr<Listener> port);
  Worker(const WorkerOptions& options, Backend& backend, Model& model, Model* draft,
         std::unique_ptr<KvStore> store, Security security);

  // Each member may use those above it.
  const WorkerOptions options_;
  const std::string numerics_id_;
  const std::string boot_id_;
  const std::unique_ptr<KvStore> store_;
  const std::unique_ptr<KvStore> draft_store_;  // Null without a draft model.
  Engine engine_;
  std::unique_ptr<KvEventPublisher> kv_events_;
  std::unique_ptr<CommunicatorPool> communicators_;
  const Security security_;
  CallGate gate_;
  std::jthread engine_thread_;
  std::unique_ptr<Role> role_;
  std::unique_ptr<GrpcServer> server_;
};

}  // namespace kvrelay
