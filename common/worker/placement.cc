#include "common/worker/placement.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/kv/pool_shares.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/model_loader.h"
#include "common/worker/draft_model.h"
#include "common/worker/memory.h"

namespace kvrelay {
namespace {

// The result has no host yet.
ModelSplit ChooseSplit(const WorkerOptions& options, const StoredModel& model,
                       const StoredModel* draft, const Accelerator* gpu) {
  const int num_layers = model.config.num_layers();
  if (!gpu) return {.num_host_layers = num_layers};
  if (options.gpu_layers >= 0)
    return {.num_host_layers = std::max(0, num_layers - options.gpu_layers)};
  if (!options.gpu_memory.is_set() || options.num_ranks > 1) return {};
  const ModelSplit split = SplitToFit(options, model, draft, gpu->memory());
  if (split.num_host_layers > 0) {
    LogWarning(num_layers - split.num_host_layers, " of ", num_layers,
               " layers fit --gpu-memory; the rest run on the CPU, which is far slower");
  }
  if (split.has_stray_experts()) {
    LogWarning("the experts of the first ", split.num_host_expert_layers,
               " layers do not fit --gpu-memory; they run on the CPU, which is far slower");
  }
  return split;
}

// Where activations are rounded to bf16 anyway, a bf16 cache costs little precision,
// holds whatever the model was trained to produce, and lets attention use bf16 instructions.
// Elsewhere, f16's three extra bits of precision are worth more.
DType ChooseKvDType(const WorkerOptions& options, const StoredModel& model, bool is_on_gpu) {
  if (!options.is_kv_dtype_auto) return options.kv_dtype;
  const bool rounds_on_cpu = options.CpuActivations() == DType::kBF16 && !model.is_quantized;
  const bool rounds = is_on_gpu ? model.HasBf16Weights() || model.is_quantized
                                : model.HasBf16Weights() && rounds_on_cpu;
  return rounds ? DType::kBF16 : DType::kF16;
}

// What decides how a GPU cuts its sums.
std::string KindOf(Backend& gpu) {
  return Cat(gpu.name(), " with ", gpu.accelerator()->memory().num_processors, " multiprocessors");
}

// Unless the system can swap, it would kill the process without any message.
void WarnIfTooLarge(const WorkerOptions& options, int64_t host_bytes) {
  if (!options.offload_dir.empty() || host_bytes < options.resources.memory_bytes) return;
  LogWarning("the CPU's ", FormatBytes(host_bytes), " of weights exceed the memory limit of ",
             FormatBytes(options.resources.memory_bytes), "; use --offload-dir or --weights");
}

}  // namespace

absl::StatusOr<PlacedModel> PlaceModel(const std::filesystem::path& path,
                                       const WorkerOptions& options,
                                       std::unique_ptr<Backend> backend,
                                       BackendFactory create_backend) {
  KVRELAY_ASSIGN_OR_RETURN(StoredModel model, OpenModel(path, options.load));
  KVRELAY_ASSIGN_OR_RETURN(std::optional<StoredModel> draft, OpenDraftModel(options, model));
  KVRELAY_ASSIGN_OR_RETURN(const StoredModel first_rank,
                           FirstRankOf(model, options.load, options.num_ranks));
  const Accelerator* const gpu = backend->accelerator();
  ModelSplit split = ChooseSplit(options, model, draft ? &*draft : nullptr, gpu);
  const bool is_all_on_host = split.num_host_layers == model.config.num_layers();
  if (!is_all_on_host && options.activations == DType::kF32) {
    return InvalidArgument(
        "--activations f32 needs --device cpu: a GPU rounds a product's input to the weights' "
        "type");
  }
  const int64_t model_bytes = model.sizes.total_bytes();
  WarnIfTooLarge(options, is_all_on_host ? model_bytes + (draft ? draft->sizes.total_bytes() : 0)
                                         : model_bytes - model.sizes.BytesBeyond(
                                                             split.num_host_layers,
                                                             split.num_host_expert_layers));

  PlacedModel placed{.backend = std::move(backend), .options = options};
  placed.options.kv_dtype = ChooseKvDType(options, model, /*is_on_gpu=*/!is_all_on_host);
  if (!split.uses_host()) {
    placed.options.engine.budget =
        BudgetOnDevice(options, first_rank, draft ? &*draft : nullptr, gpu->memory());
  }
  if (!gpu) split = {};  // `backend` is the host.
  // A draft model would have to wait for the pass that is ahead, and seem slower than it is.
  placed.options.engine.overlaps = !split.uses_host() && options.overlaps.value_or(gpu && !draft);
  if (split.uses_host()) {
    WorkerOptions on_cpu = options;
    on_cpu.device = {Device::kCpu};
    KVRELAY_ASSIGN_OR_RETURN(placed.host, create_backend(on_cpu));
    split.host = placed.host.get();
  }
  for (int rank = 1; rank < options.num_ranks; ++rank) {
    WorkerOptions on_next = options;
    on_next.device.index += rank;
    KVRELAY_ASSIGN_OR_RETURN(placed.other_ranks.emplace_back(), create_backend(on_next));
    split.other_ranks.push_back(placed.other_ranks.back().get());
    // Each rank chooses the experts by itself, so all must round their scores alike.
    const std::string first = KindOf(*placed.backend), own = KindOf(*split.other_ranks.back());
    if (own == first) continue;
    return InvalidArgument("--tensor-parallel needs GPUs of one kind, but got ", first, " and ",
                           own);
  }
  KVRELAY_ASSIGN_OR_RETURN(placed.model,
                           LoadModel(std::move(model), *placed.backend, options.load, split));
  if (is_all_on_host && placed.host) placed.backend = std::move(placed.host);
  if (!draft) return placed;
  auto loaded = LoadModel(*std::move(draft), *placed.backend, options.load);
  if (!loaded.ok()) return Annotate(loaded.status(), "--draft-model");
  placed.draft = *std::move(loaded);
  return placed;
}

absl::StatusOr<std::unique_ptr<KvStore>> CreatePool(const WorkerOptions& options, Backend& backend,
                                                    const ModelInfo& model, int num_pages) {
  KvGeometry geometry = model.Geometry(options.page_size, options.kv_dtype);
  if (options.kv_layout != KvLayout::kPaged) {
    KVRELAY_ASSIGN_OR_RETURN(
        geometry.layout,
        ContiguousLayout(PoolShares::Of(geometry, num_pages).MaxPages(num_pages), options.page_size,
                         options.engine.ContextOf(model), options.engine.budget.max_batch,
                         options.kv_layout == KvLayout::kContiguousByLayer));
  }
  return CreateKvStore(backend, model.split, geometry, num_pages);
}

std::string DescribeDevices(const Backend& backend, const ModelSplit& split,
                            std::string (Backend::*name)() const) {
  if (!split.uses_host()) return (backend.*name)();
  const std::string experts =
      split.has_stray_experts() ? Cat(",experts:", split.num_host_expert_layers) : "";
  return Cat((split.host->*name)(), ":", split.num_host_layers, experts, "+", (backend.*name)());
}

}  // namespace kvrelay
