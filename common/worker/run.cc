#include "common/worker/run.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <memory>
#include <thread>
#include <utility>

#include "common/base/exit_after.h"
#include "common/base/log.h"
#include "common/base/stop_signals.h"
#include "common/base/units.h"
#include "common/kv/tiers/page_folder.h"
#include "common/model/load.h"
#include "common/worker/fetch_model.h"
#include "common/worker/placement.h"
#include "common/worker/routes.h"

namespace kvrelay {
namespace {

// Ranks may take this many times --liveness-timeout to run their first passes and capture graphs.
constexpr int kWarmUpTimeouts = 5;

// What the signal handlers share with the main thread.
std::atomic<bool> is_serving = false;
StopSignals stop_signals;
std::atomic<int> stop_signal = 0;  // The first one, which decides whether the worker drains.
std::atomic<bool> is_release_wanted = false;
sem_t signalled;

// Before the worker serves there is nothing to wind down. A repeated request ends the process at
// once, which may lose sessions that it had yet to hand over.
void HandleStopSignal(int number) {
  if (!is_serving) _exit(0);
  stop_signals.Note();
  if (stop_signals.is_repeated()) _exit(1);
  int none = 0;
  stop_signal.compare_exchange_strong(none, number);
  sem_post(&signalled);
}

void HandleReleaseSignal(int /*number*/) {
  is_release_wanted = true;
  sem_post(&signalled);
}

// Ranks that wait for a stuck one hold their GPUs for ever, so such a worker does not wait for
// someone to act on its probe.
void EndIfRankIsStuck(const WorkerOptions& options, const Worker& worker) {
  if (options.num_ranks == 1 || worker.Progress().ok()) return;
  LogError("a rank has not ended its step within --liveness-timeout; exiting");
  _exit(1);
}

void AwaitStopSignal(const WorkerOptions& options, Worker& worker) {
  for (timespec next{}; stop_signal == 0; worker.PublishHealth()) {
    clock_gettime(CLOCK_MONOTONIC, &next);
    ++next.tv_sec;
    sem_clockwait(&signalled, CLOCK_MONOTONIC, &next);
    EndIfRankIsStuck(options, worker);
    if (!is_release_wanted.exchange(false)) continue;
    LogInfo("releasing the KV memory that no request or session holds");
    worker.ReleaseMemory();
  }
}

absl::Status StillLoading() {
  return absl::UnavailableError("the worker is still loading its model");
}

// A program's stand-in, served until this is destroyed.
struct StandInServer {
  CallGate gate;
  std::unique_ptr<StandIn> stand_in;
  std::unique_ptr<GrpcServer> server;
};

// Returns null if the program has no stand-in.
absl::StatusOr<std::unique_ptr<StandInServer>> StartStandIn(const WorkerProgram& program,
                                                            const WorkerOptions& options,
                                                            const Security& security,
                                                            const std::shared_ptr<Listener>& port) {
  if (!program.stand_in) return nullptr;
  std::unique_ptr<StandInServer> started(
      new StandInServer{{security.api_keys.get(), security.worker_keys.get(), StillLoading,
                         &options.allowed_origins}});
  KVRELAY_ASSIGN_OR_RETURN(started->stand_in, program.stand_in(started->gate));
  if (!started->stand_in) return nullptr;
  KVRELAY_ASSIGN_OR_RETURN(started->server, GrpcServer::Start(port, started->stand_in->services(),
                                                              security.tls, StillLoading()));
  return started;
}

// Drains the worker if SIGTERM asked for that. Afterwards it is safe to destroy.
absl::Status WindDown(const WorkerOptions& options, Worker& worker, Routes& routes) {
  LogInfo("shutting down");
  ExitAfter(options.drain_timeout, "not stopped after --drain-timeout").detach();
  if (stop_signal == SIGTERM && worker.Liveness().ok()) {
    worker.GoUnhealthy();
    routes.ForEachServer(&HttpServer::StopKeepingAlive);
    std::this_thread::sleep_for(options.drain_delay);
    routes.ForEachServer(&HttpServer::CloseKeptConnections);
    worker.Drain();
  }
  routes.set_worker(nullptr);
  if (const absl::Status liveness = worker.Liveness(); !liveness.ok()) {
    LogError(liveness.message());
    _exit(1);
  }
  return worker.CheckNothingIsLost();
}

absl::Status Serve(const WorkerProgram& program, const WorkerOptions& options) {
  // Everything that can be checked without the model is checked before its download.
  KVRELAY_RETURN_IF_ERROR(CheckOptions(options));
  KVRELAY_ASSIGN_OR_RETURN(const Security security, Security::Open(options));
  absl::StatusOr<std::shared_ptr<Listener>> port = BindGrpcPort(options.listen);
  if (!port.ok()) return Error(port.status().code(), port.status().message(), "; change --listen");
  KVRELAY_RETURN_IF_ERROR(CheckExposure(options, program.serves_clients, program.serves_workers));
  if (const TierOptions& tiers = options.engine.tiers; !tiers.folder.empty()) {
    KVRELAY_RETURN_IF_ERROR(PageFolder(tiers.folder, tiers.folder_bytes).Prepare());
  }
  Routes routes(options, security, program.error_shape, program.page);
  KVRELAY_ASSIGN_OR_RETURN(const Address http, routes.Listen());
  if (options.only_checks) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<StandInServer> stand_in,
                           StartStandIn(program, options, security, *port));

  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, program.create_backend(options));
  LogInfo("limits: ", options.resources.num_cpus, " CPUs and ",
          FormatBytes(options.resources.memory_bytes), "; using ", backend->name(),
          " with --threads ", options.num_threads);

  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(options.model));
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(path));
  KVRELAY_ASSIGN_OR_RETURN(const RoleFactory make_role, program.load_role(files));
  KVRELAY_ASSIGN_OR_RETURN(const PlacedModel placed,
                           PlaceModel(path, options, std::move(backend), program.create_backend));
  const ModelInfo& info = placed.model->info();
  LogInfo("loaded ", options.model, ": ", info.architecture, ", ", FormatBytes(info.weight_bytes),
          " of weights on ", options.num_ranks > 1 ? Cat(options.num_ranks, " x ") : "",
          DescribeDevices(*placed.backend, info.split));
  if (placed.draft) {
    LogInfo("drafting with ", options.draft_model, ": ",
            FormatBytes(placed.draft->info().weight_bytes), " of weights");
  }

  std::jthread warm_up_deadline;
  if (options.num_ranks > 1) {
    warm_up_deadline = ExitAfter(
        kWarmUpTimeouts * options.liveness_timeout,
        Cat("the ranks have not warmed up within ", kWarmUpTimeouts, " times --liveness-timeout"));
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker,
                           Worker::Start(placed.options, *placed.backend, *placed.model, make_role,
                                         security, placed.draft.get(), *std::move(port)));
  warm_up_deadline = {};
  routes.set_worker(worker.get());
  is_serving = true;
  stand_in.reset();
  std::printf("%s ready grpc=%s http=%s\n", program.name.c_str(),
              worker->address().ToString().c_str(), http.ToString().c_str());
  std::fflush(stdout);

  AwaitStopSignal(options, *worker);
  return WindDown(options, *worker, routes);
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
