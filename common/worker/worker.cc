#include "common/worker/worker.h"

#include <algorithm>
#include <new>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/base/version.h"

namespace kvrelay {
namespace {

constexpr int64_t kMaxPages = 1 << 26;

// On a GPU the pool takes all that is free and allowed, but for a tenth for activations.
absl::StatusOr<int64_t> DevicePoolBytes(const WorkerOptions& options, const ModelInfo& model,
                                        int64_t free_bytes) {
  if (options.gpu_memory_bytes) {
    free_bytes = std::clamp<int64_t>(*options.gpu_memory_bytes - model.weight_bytes, 0, free_bytes);
  }
  const int64_t size_bytes = options.kv_memory_bytes.value_or(free_bytes / 10 * 9);
  if (size_bytes <= free_bytes && free_bytes > 0) return size_bytes;
  return InvalidArgument(
      "the weights leave ", FormatBytes(free_bytes),
      " of the GPU's memory, or of --gpu-memory, for the KV pool; lower --kv-memory");
}

}  // namespace

absl::StatusOr<int> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                               const OwnMemory* device) {
  const int64_t page_bytes = model.Geometry(options.page_size, options.kv_dtype).PageBytes();
  // A quarter leaves room for a second worker on the same machine, and for all else that they need.
  const int64_t spare_bytes =
      std::max<int64_t>(0, options.resources.memory_bytes - model.weight_bytes);
  int64_t size_bytes = options.kv_memory_bytes.value_or(spare_bytes / 4);
  if (device) {
    KVRELAY_ASSIGN_OR_RETURN(size_bytes, DevicePoolBytes(options, model, device->FreeBytes()));
  }
  int64_t num_pages = std::min(size_bytes / page_bytes, kMaxPages);
  if (num_pages == 0) {
    return InvalidArgument("a KV pool of ", FormatBytes(size_bytes), " holds no page of ",
                           FormatBytes(page_bytes), "; raise --kv-memory or the memory limit");
  }
  if (!options.kv_memory_bytes) {
    const int64_t num_full_batch_pages =
        options.engine.budget.max_batch * CeilDiv(model.max_context, options.page_size);
    num_pages = std::min(num_pages, num_full_batch_pages);
  }
  return num_pages;
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(const WorkerOptions& options,
                                                      Backend& backend, Model& model,
                                                      const RoleFactory& make_role) {
  if (options.engine.max_context > model.info().max_context) {
    return InvalidArgument("--max-context ", options.engine.max_context,
                           " is beyond the model's own limit of ", model.info().max_context);
  }
  const auto* const device = dynamic_cast<const OwnMemory*>(&backend);
  KVRELAY_ASSIGN_OR_RETURN(const int num_pages, SizeKvPool(options, model.info(), device));
  std::unique_ptr<Worker> worker;
  try {
    worker.reset(new Worker(options, backend, model, num_pages));
  } catch (const std::bad_alloc&) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot reserve a KV pool of ", num_pages,
                 " pages; lower --kv-memory");
  }
  Engine& engine = worker->engine_;
  const int64_t pool_bytes = num_pages * engine.geometry().PageBytes();
  LogInfo("KV pool: ", FormatBytes(pool_bytes), " of ", NameOf(options.kv_dtype), " in ", num_pages,
          " pages of ", options.page_size, " tokens; context limit ", engine.limits().max_tokens());
  if (!device && pool_bytes + model.info().weight_bytes > options.resources.memory_bytes) {
    LogWarning("the weights and a full KV pool exceed the memory limit of ",
               FormatBytes(options.resources.memory_bytes), "; lower --kv-memory");
  }

  KVRELAY_RETURN_IF_ERROR(Annotate(engine.WarmUp(), "warm-up failed"));
  worker->engine_thread_ =
      std::jthread([&engine](const std::stop_token& stop) { engine.Run(stop); });
  KVRELAY_ASSIGN_OR_RETURN(worker->role_,
                           make_role({engine, worker->options_, worker->numerics_id_}));
  KVRELAY_ASSIGN_OR_RETURN(worker->server_,
                           GrpcServer::Start(options.listen, worker->role_->services()));
  return worker;
}

Worker::Worker(const WorkerOptions& options, Backend& backend, Model& model, int num_pages)
    : options_(options),
      numerics_id_(Cat(BuildId(), "/", backend.name(), "/weights-", NameOf(options.load.weights),
                       "/kv-", NameOf(options.kv_dtype))),
      store_(backend.CreateKvStore(model.info().Geometry(options.page_size, options.kv_dtype),
                                   num_pages)),
      engine_(model, *store_, options.engine) {}

Worker::~Worker() { engine_.Close(); }

std::string Worker::Metrics() const {
  const EngineStats now = stats();
  return RenderMetrics(now, role_->Counters(now));
}

}  // namespace kvrelay
