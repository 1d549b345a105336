#include "common/worker/worker.h"

#include <sys/utsname.h>

#include <algorithm>
#include <future>
#include <new>
#include <stdexcept>

#include "common/base/random.h"
#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/base/version.h"
#include "common/kv/tiers/page_folder.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/sharded_kv_store.h"
#include "common/transfer/nccl/communicator_pool.h"
#include "common/transfer/prefill_server.h"
#include "common/worker/communicators.h"
#include "common/worker/kv_event_publisher.h"
#include "common/worker/memory.h"
#include "common/worker/placement.h"
#include "kernels/shard.h"

namespace kvrelay {
namespace {

EngineOptions EngineOptionsOf(const WorkerOptions& options, Backend& backend,
                              std::string numerics_id) {
  EngineOptions engine = options.engine;
  engine.numerics_id = std::move(numerics_id);
  // On a CPU, the memory would serve better as part of the pool.
  engine.tiers.memory_bytes = options.cache_memory_bytes.value_or(
      backend.accelerator() ? options.resources.memory_bytes / 8 : 0);
  return engine;
}

absl::Status CheckTiers(const WorkerOptions& options, const KvGeometry& geometry) {
  const TierOptions& tiers = options.engine.tiers;
  const int64_t page_bytes = StoredPageFormat(geometry, /*model_key=*/0).size_bytes() +
                             geometry.WindowPageBytes() + geometry.StateBytes();
  if (tiers.folder.empty() ||
      PageFolder(tiers.folder, tiers.folder_bytes).NumPagesKept(page_bytes) > 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("--cache-size ", FormatBytes(tiers.folder_bytes),
                         " is too small for a page of ", FormatBytes(page_bytes),
                         geometry.StateBytes() > 0 ? ", with its recurrent state" : "");
}

absl::Status CheckAttention(const WorkerOptions& options, Backend& gpu, const ModelInfo& model) {
  const int num_ranks = model.split.num_ranks();
  const KvGeometry geometry =
      GeometryOfShard(model.Geometry(options.page_size, options.kv_dtype), num_ranks);
  std::vector<LayerShape> checked;
  for (int layer = model.split.num_host_layers; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    if (!shape.has_pages() || std::ranges::count(checked, shape) > 0) continue;
    checked.push_back(shape);
    AttentionSpec spec = model.attention.ForLayers({&layer, 1});
    spec.num_heads /= num_ranks;
    spec.num_kv_heads = shape.num_heads;
    spec.head_dim = shape.head_dim;
    const std::optional<std::string> fault = gpu.accelerator()->CheckAttention(
        spec, {1, shape.num_heads, shape.head_dim, geometry.page_size, geometry.dtype});
    if (!fault) continue;
    return Error(absl::StatusCode::kFailedPrecondition, gpu.name(),
                 " failed its check with this model's heads: ", *fault,
                 "; --kv-dtype f32 selects a slower kernel");
  }
  return absl::OkStatus();
}

std::string EventTopic(const WorkerOptions& options) {
  if (!options.kv_events_topic.empty()) return options.kv_events_topic;
  utsname host{};
  uname(&host);
  return Cat("kv@", +host.nodename, "@",
             options.served_model_name.empty() ? options.model : options.served_model_name);
}

}  // namespace

std::unique_ptr<PrefillServer> RoleContext::CreatePrefillServer() const {
  return PrefillServer::Create(engine, gate,
                               {.boot_id = boot_id,
                                .numerics_id = numerics_id,
                                .stall_timeout = options.stall_timeout,
                                .communicators = communicators},
                               options.engine.max_requests);
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(const WorkerOptions& options,
                                                      Backend& backend, Model& model,
                                                      const RoleFactory& make_role,
                                                      const Security& security, Model* draft,
                                                      std::shared_ptr<Listener> port) {
  if (options.engine.max_context > model.info().max_context) {
    return InvalidArgument("--max-context ", options.engine.max_context,
                           " is beyond the model's own limit of ", model.info().max_context);
  }
  if (!port) {
    KVRELAY_ASSIGN_OR_RETURN(port, BindGrpcPort(options.listen));
  }
  try {
    return Build(options, backend, model, make_role, security, draft, std::move(port));
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "cannot reserve the KV pool and the activations; lower --kv-memory, --max-batch or "
        "--prefill-chunk, or use --kv-layout paged");
  } catch (const std::runtime_error& failure) {  // The device has failed.
    return Error(absl::StatusCode::kFailedPrecondition, backend.name(),
                 " failed while the worker started: ", failure.what());
  }
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Build(const WorkerOptions& options,
                                                      Backend& backend, Model& model,
                                                      const RoleFactory& make_role,
                                                      const Security& security, Model* draft,
                                                      std::shared_ptr<Listener> port) {
  Accelerator* const device = backend.accelerator();
  for (const Model* each : {&model, draft}) {
    if (!device || !each) continue;
    for (Backend* rank : each->info().split.RanksFrom(backend)) {
      KVRELAY_RETURN_IF_ERROR(CheckAttention(options, *rank, each->info()));
    }
  }
  const std::vector<Backend*> ranks = model.info().split.RanksFrom(backend);
  const PassLimits pass = options.engine.LargestPass(model.info(), options.page_size);
  if (device) model.Reserve(pass);
  if (device && draft) draft->Reserve(pass);
  const ModelInfo* const draft_info = draft ? &draft->info() : nullptr;
  KVRELAY_ASSIGN_OR_RETURN(
      const PoolSize pool,
      SizeKvPool(options, model.info(), draft_info,
                 device ? std::optional(FullestDevice(options.gpu_memory, ranks)) : std::nullopt));
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<KvStore> store,
                           CreatePool(options, backend, model.info(), pool.num_pages));
  KVRELAY_RETURN_IF_ERROR(CheckTiers(options, store->geometry()));
  std::unique_ptr<Worker> worker(
      new Worker(options, backend, model, draft, std::move(store), security));
  Engine& engine = worker->engine_;
  LogInfo("KV pool: ", FormatBytes(pool.size_bytes), " of ", NameOf(options.kv_dtype), " in ",
          pool.num_pages, " pages of ", options.page_size, " tokens; context limit ",
          engine.limits().max_tokens());
  if (device) {
    LogInfo("steps of up to ", options.engine.budget.prefill_chunk, " prompt tokens and ",
            options.engine.budget.max_batch, " sequences");
  }
  if (!device && pool.size_bytes + ResidentWeightBytes(options, model.info(), draft_info) >
                     options.resources.memory_bytes) {
    LogWarning("the weights and a full KV pool exceed the memory limit of ",
               FormatBytes(options.resources.memory_bytes), "; lower --kv-memory");
  }

  KVRELAY_RETURN_IF_ERROR(Annotate(engine.WarmUp(), "warm-up failed"));
  KVRELAY_ASSIGN_OR_RETURN(
      worker->communicators_,
      OpenCommunicatorPool(
          options, ranks, /*is_split=*/model.info().split.num_host_layers > 0,
          pool.device_bytes -
              worker->store_->committed_bytes() /
                  CountDistinctShards(worker->store_->geometry(), model.info().split.num_ranks())));
  if (!options.kv_events.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(
        worker->kv_events_,
        KvEventPublisher::Start(options.kv_events, EventTopic(options), engine));
  }
  worker->engine_thread_ =
      std::jthread([&engine](const std::stop_token& stop) { engine.Run(stop); });
  KVRELAY_ASSIGN_OR_RETURN(
      worker->role_,
      make_role({engine, worker->options_, worker->numerics_id_, worker->boot_id_, worker->gate_,
                 worker->security_.credentials, worker->communicators_.get()}));
  KVRELAY_ASSIGN_OR_RETURN(
      worker->server_, GrpcServer::Start(std::move(port), worker->role_->services(), security.tls));
  return worker;
}

Worker::Worker(const WorkerOptions& options, Backend& backend, Model& model, Model* draft,
               std::unique_ptr<KvStore> store, Security security)
    : options_(options),
      numerics_id_(
          Cat(BuildId(), "/", DescribeDevices(backend, model.info().split, &Backend::numerics),
              "/weights-", NameOf(options.load.weights), "/kv-", NameOf(options.kv_dtype))),
      boot_id_(RandomId()),
      store_(std::move(store)),
      draft_store_(draft
                       ? CreateKvStore(backend, /*split=*/{},
                                       draft->info().Geometry(options.page_size, options.kv_dtype),
                                       store_->num_pages())
                       : nullptr),
      engine_(model, *store_, EngineOptionsOf(options, backend, numerics_id_),
              draft ? std::optional(DraftModel{*draft, *draft_store_}) : std::nullopt),
      security_(std::move(security)),
      gate_(
          security_.api_keys.get(), security_.worker_keys.get(), [this] { return Progress(); },
          &options_.allowed_origins) {}

Worker::~Worker() {
  engine_.Close();
  gate_.CutOff();
}

absl::Status Worker::Progress() const {
  const Duration time = engine_.time_in_step();
  if (time <= options_.liveness_timeout) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable, "the engine has been in one step for ",
               ToSeconds(time), " s (--liveness-timeout); restart the worker");
}

absl::Status Worker::Liveness() const {
  KVRELAY_RETURN_IF_ERROR(Progress());
  if (!communicators_ || !communicators_->is_stuck()) return absl::OkStatus();
  return absl::UnavailableError("a call of NCCL has not returned; restart the worker");
}

absl::Status Worker::Health() const {
  KVRELAY_RETURN_IF_ERROR(Liveness());
  return gate_.is_closing() ? ShuttingDown() : absl::OkStatus();
}

absl::Status Worker::Readiness() const {
  KVRELAY_RETURN_IF_ERROR(Health());
  if (server_->IsFull())
    return absl::UnavailableError("--listen has its most connections (ulimit -n)");
  return engine_.is_full() ? absl::UnavailableError("the queue is full (--max-requests)")
                           : absl::OkStatus();
}

void Worker::GoUnhealthy() {
  gate_.AnnounceClosing();
  PublishHealth();
}

void Worker::Drain() {
  gate_.Close();

  // Open calls get the first 60% of the time. Moving the sessions that they held may go on until
  // 85%, and the rest is for exiting.
  const Duration time = options_.drain_timeout - options_.drain_delay;
  const TimePoint calls_end = Clock::now() + time * 3 / 5,
                  moves_end = Clock::now() + time * 17 / 20;
  std::stop_source stop_moving;
  const std::future<void> moving =
      std::async(std::launch::async, [&] { role_->Drain(stop_moving.get_token()); });
  const auto await_idle = [this](TimePoint end) {
    while (!gate_.is_idle() && Clock::now() < end)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return gate_.is_idle();
  };
  if (!await_idle(calls_end)) {
    LogInfo("ending the calls that are still open, for their clients to resume elsewhere");
    engine_.Close(kMinPriority);
    gate_.CutOff();
  }
  moving.wait_until(moves_end);
  stop_moving.request_stop();
  await_idle(moves_end);
}

std::string Worker::Metrics() const {
  EngineStats now = stats();
  now.num_refused += role_->CountRefusedCalls();
  MetricsPage page;
  page.AddEngine(now);
  page.AddDevices(engine_.model_info());
  role_->AddMetrics(now, page);
  if (communicators_) {
    const CommunicatorTotals& totals = communicators_->totals();
    page.Counter("nccl_links", "NCCL communicators that passed their probe.", totals.num_made);
    page.Counter("nccl_failures", "NCCL communicators aborted after a failure.", totals.num_failed);
    page.Counter("nccl_bytes", "KV payload that arrived over NCCL.", totals.size_bytes);
  }
  if (options_.has_gateway_metrics) page.AddGatewayGauges(now, engine_.limits());
  return page.Render();
}

}  // namespace kvrelay
