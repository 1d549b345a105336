#include "common/worker/placement.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/model/load.h"
#include "common/model/split_kv_store.h"
#include "common/worker/draft_model.h"
#include "common/worker/memory.h"

namespace kvrelay {
namespace {

int CountHostLayers(const WorkerOptions& options, const DecoderConfig& config,
                    const ModelSizes& sizes, const ModelOutline* draft, const Accelerator& gpu) {
  if (options.gpu_layers >= 0) return std::max(0, config.num_layers - options.gpu_layers);
  if (!options.gpu_memory.is_set()) return 0;
  const int num_fitting = CountFittingLayers(options, config, sizes, draft, gpu.memory());
  if (num_fitting < config.num_layers) {
    LogWarning(num_fitting, " of ", config.num_layers,
               " layers fit --gpu-memory; the rest run on the CPU, which is far slower");
  }
  return config.num_layers - num_fitting;
}

// The system would end the process without a word, unless it can swap.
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
  KVRELAY_ASSIGN_OR_RETURN(const std::optional<DraftCheckpoint> draft,
                           FindDraftModel(options, path));
  PlacedModel placed{.backend = std::move(backend)};
  bool is_all_on_host = false;
  const auto choose = [&](const DecoderConfig& config,
                          const ModelSizes& sizes) -> absl::StatusOr<LayerSplit> {
    const Accelerator* const gpu = placed.backend->accelerator();
    const int count =
        gpu ? CountHostLayers(options, config, sizes, draft ? &draft->outline : nullptr, *gpu)
            : config.num_layers;
    is_all_on_host = count == config.num_layers;
    WarnIfTooLarge(options, sizes.BytesBeyond(0) - (is_all_on_host ? 0 : sizes.BytesBeyond(count)));
    if (!gpu || count == 0) return LayerSplit{};
    WorkerOptions on_cpu = options;
    on_cpu.device = {Device::kCpu};
    KVRELAY_ASSIGN_OR_RETURN(placed.host, create_backend(on_cpu));
    return LayerSplit{placed.host.get(), count};
  };
  KVRELAY_ASSIGN_OR_RETURN(placed.model,
                           LoadModel(path, *placed.backend, options.Loading(), choose));
  if (is_all_on_host && placed.host) placed.backend = std::move(placed.host);
  if (!draft) return placed;
  auto loaded = LoadModel(draft->path, *placed.backend, options.Loading());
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
        ContiguousLayout(num_pages, options.page_size, options.engine.ContextOf(model),
                         options.engine.budget.max_batch,
                         options.kv_layout == KvLayout::kContiguousByLayer));
  }
  return CreateKvStore(backend, model.split, geometry, num_pages);
}

std::string DescribeDevices(const Backend& backend, const LayerSplit& split) {
  if (split.num_host_layers == 0) return backend.name();
  return Cat(split.host->name(), ":", split.num_host_layers, "+", backend.name());
}

}  // namespace kvrelay
