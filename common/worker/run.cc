#include "common/worker/run.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <thread>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/model/hub/hub.h"
#include "common/model/load.h"
#include "common/worker/placement.h"
#include "common/worker/routes.h"

namespace kvrelay {
namespace {

std::atomic<bool> is_serving = false;
std::atomic<int> stop_signal = 0;
std::atomic<bool> is_release_wanted = false;
sem_t signalled;

// Before the worker serves there is nothing to wind down, and a second signal means "now".
void HandleStopSignal(int number) {
  if (!is_serving.exchange(false)) _exit(0);
  stop_signal = number;
  sem_post(&signalled);
}

void HandleReleaseSignal(int /*number*/) {
  is_release_wanted = true;
  sem_post(&signalled);
}

void AwaitStopSignal(Worker& worker) {
  for (timespec next{}; stop_signal == 0; worker.PublishHealth()) {
    clock_gettime(CLOCK_MONOTONIC, &next);
    ++next.tv_sec;
    sem_clockwait(&signalled, CLOCK_MONOTONIC, &next);
    if (!is_release_wanted.exchange(false)) continue;
    LogInfo("releasing the KV memory that no request or session holds");
    worker.ReleaseMemory();
  }
}

// Whatever hangs, the process ends by then.
void ExitWithin(Duration timeout) {
  std::thread([timeout] {
    std::this_thread::sleep_for(timeout);
    LogError("not stopped after --drain-timeout; exiting now");
    _exit(1);
  }).detach();
}

absl::StatusOr<Address> ListenForHttp(const WorkerOptions& options, const Security& security,
                                      Routes& routes) {
  HttpOptions http{options.http_idle_timeout};
  if (options.admin) {
    KVRELAY_ASSIGN_OR_RETURN(const Address admin,
                             routes.Listen(*options.admin, http, "--admin", /*serves_role=*/false));
    LogInfo("health and metrics are also on ", admin.ToString());
  }
  if (security.tls) http.tls = [tls = security.tls] { return tls->Get()->context; };
  return routes.Listen(options.HttpAddress(), http,
                       options.http ? "--http" : "--listen, or set --http", /*serves_role=*/true);
}

absl::Status Serve(const WorkerProgram& program, const WorkerOptions& options) {
  KVRELAY_RETURN_IF_ERROR(CheckOptions(options));
  KVRELAY_ASSIGN_OR_RETURN(const Security security, Security::Open(options));
  Routes routes;
  KVRELAY_ASSIGN_OR_RETURN(const Address http, ListenForHttp(options, security, routes));

  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, program.create_backend(options));
  LogInfo("limits: ", options.resources.num_cpus, " CPUs and ",
          FormatBytes(options.resources.memory_bytes), "; using ", backend->name(),
          " with --threads ", options.num_threads);

  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, ResolveModel(options.model));
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
  KVRELAY_ASSIGN_OR_RETURN(const RoleFactory make_role, program.load_role(folder));
  KVRELAY_ASSIGN_OR_RETURN(const PlacedModel placed,
                           PlaceModel(path, options, std::move(backend), program.create_backend));
  const ModelInfo& info = placed.model->info();
  LogInfo("loaded ", options.model, ": ", info.architecture, ", ", FormatBytes(info.weight_bytes),
          " of weights on ", DescribeDevices(*placed.backend, info.split));
  if (placed.draft) {
    LogInfo("drafting with ", options.draft_model, ": ",
            FormatBytes(placed.draft->info().weight_bytes), " of weights");
  }

  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker,
                           Worker::Start(options, *placed.backend, *placed.model, make_role,
                                         security, placed.draft.get()));
  routes.set_worker(worker.get());
  is_serving = true;
  std::printf("%s ready grpc=%s http=%s\n", program.name.c_str(),
              worker->address().ToString().c_str(), http.ToString().c_str());
  std::fflush(stdout);

  AwaitStopSignal(*worker);
  LogInfo("shutting down");
  ExitWithin(options.drain_timeout);
  if (stop_signal == SIGTERM && worker->Liveness().ok()) {
    worker->GoUnhealthy();
    routes.ForEachServer(&HttpServer::StopKeepingAlive);
    std::this_thread::sleep_for(options.drain_delay);
    routes.ForEachServer(&HttpServer::CloseKeptConnections);
    worker->Drain();
  }
  routes.set_worker(nullptr);
  if (const absl::Status liveness = worker->Liveness(); !liveness.ok()) {
    LogError(liveness.message());
    _exit(1);
  }
  return absl::OkStatus();
}

}  // namespace

int RunWorker(const WorkerProgram& program, const WorkerOptions& options) {
  ConfigureLog(program.name, options.log_level, options.log_format);
  RaiseDescriptorLimit();
  sem_init(&signalled, 0, 0);
  std::signal(SIGINT, HandleStopSignal);
  std::signal(SIGTERM, HandleStopSignal);
  std::signal(SIGUSR1, HandleReleaseSignal);
  std::signal(SIGPIPE, SIG_IGN);

  const absl::Status status = Serve(program, options);
  if (!status.ok()) LogError(status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace kvrelay
