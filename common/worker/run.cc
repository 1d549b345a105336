#include "common/worker/run.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/model/hub/hub.h"
#include "common/model/load.h"
#include "common/rpc/http_errors.h"

namespace kvrelay {
namespace {

std::atomic<bool> is_serving = false;
sem_t stop_requested;

// Before the worker serves there is nothing to wind down, and a second signal means "now".
void HandleStopSignal(int) {
  if (!is_serving.exchange(false)) _exit(0);
  sem_post(&stop_requested);
}

// The HTTP routes. They are up before the model is, so that probes can tell slow from dead.
class Routes {
 public:
  void set_worker(const Worker* worker) {
    const std::lock_guard lock(mutex_);
    worker_ = worker;
  }

  absl::StatusOr<Address> Listen(const Address& address, std::string_view flag, bool serves_role) {
    auto server = HttpServer::Start(
        address, [this, serves_role](const auto& exchange) { Route(exchange, serves_role); });
    if (!server.ok())
      return Error(server.status().code(), server.status().message(), "; change ", flag);
    return servers_.emplace_back(*std::move(server))->address();
  }

 private:
  void Route(const std::shared_ptr<HttpExchange>& exchange, bool serves_role) {
    const HttpRequest& request = exchange->request();
    const std::lock_guard lock(mutex_);
    if (!worker_) return exchange->Reply(HttpError(503, "the worker is starting or stopping"));
    if (request.path != "/health" && request.path != "/metrics") {
      if (serves_role && worker_->ServeHttp(exchange)) return;
      return exchange->Reply(
          HttpError(404, Cat("nothing is served at ", request.path, " on this port")));
    }
    if (request.method != "GET") return exchange->Reply(WrongMethod("GET"));
    if (request.path == "/metrics") {
      return exchange->Reply({200, worker_->Metrics(), "text/plain; version=0.0.4; charset=utf-8"});
    }
    const absl::Status health = worker_->Health();
    exchange->Reply(health.ok() ? HttpResponse{200, "ok\n"} : HttpError(503, MessageOf(health)));
  }

  std::mutex mutex_;
  const Worker* worker_ = nullptr;
  std::vector<std::unique_ptr<HttpServer>> servers_;
};

absl::Status Serve(const WorkerProgram& program, const WorkerOptions& options) {
  Routes routes;
  KVRELAY_ASSIGN_OR_RETURN(
      const Address http,
      routes.Listen(options.HttpAddress(), options.http ? "--http" : "--listen, or set --http",
                    /*serves_role=*/true));
  if (options.admin) {
    KVRELAY_ASSIGN_OR_RETURN(const Address admin,
                             routes.Listen(*options.admin, "--admin", /*serves_role=*/false));
    LogInfo("health and metrics are also on ", admin.ToString());
  }

  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, program.create_backend(options));
  LogInfo("limits: ", options.resources.num_cpus, " CPUs and ",
          FormatBytes(options.resources.memory_bytes), "; using ", backend->name(),
          " with --threads ", options.num_threads);

  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, ResolveModel(options.model));
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
  KVRELAY_ASSIGN_OR_RETURN(const RoleFactory make_role, program.load_role(folder));
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Model> model,
                           LoadModel(path, *backend, options.load));
  LogInfo("loaded ", options.model, ": ", model->info().architecture, ", ",
          FormatBytes(model->info().weight_bytes), " of weights");

  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker,
                           Worker::Start(options, *backend, *model, make_role));
  routes.set_worker(worker.get());
  is_serving = true;
  std::printf("%s ready grpc=%s http=%s\n", program.name.c_str(),
              worker->address().ToString().c_str(), http.ToString().c_str());
  std::fflush(stdout);

  while (sem_wait(&stop_requested) != 0) {
  }
  LogInfo("shutting down");
  routes.set_worker(nullptr);
  if (const absl::Status health = worker->Health(); !health.ok()) {
    LogError(health.message());
    _exit(1);
  }
  return absl::OkStatus();
}

}  // namespace

int RunWorker(const WorkerProgram& program, const WorkerOptions& options) {
  ConfigureLog(program.name, options.log_level, options.log_format);
  RaiseDescriptorLimit();
  sem_init(&stop_requested, 0, 0);
  std::signal(SIGINT, HandleStopSignal);
  std::signal(SIGTERM, HandleStopSignal);
  std::signal(SIGPIPE, SIG_IGN);

  const absl::Status status = Serve(program, options);
  if (!status.ok()) LogError(status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace kvrelay
