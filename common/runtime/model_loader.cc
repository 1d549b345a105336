#include "common/runtime/model_loader.h"

#include <new>
#include <stdexcept>
#include <utility>

#include "common/base/exit_after.h"
#include "common/base/status.h"
#include "common/model/weight_loader.h"
#include "common/runtime/placed_decoder.h"
#include "common/runtime/tensor_parallel_model.h"

namespace kvrelay {
namespace {

// Connecting eight GPUs takes NCCL seconds, but it can hang on a faulty link.
constexpr std::chrono::minutes kConnectTimeout(5);

absl::Status CheckSplit(const DecoderConfig& config, int num_host_layers) {
  int allowed = num_host_layers;
  while (!config.CanSplitAt(allowed)) --allowed;
  if (allowed == num_host_layers) return absl::OkStatus();
  return InvalidArgument("its last layers read the KV of layer ", allowed,
                         ", so they must be on one device with it; set --gpu-layers to 0, or to ",
                         config.num_layers() - allowed, " or more");
}

absl::StatusOr<std::unique_ptr<Model>> LoadAndPlace(const StoredModel& stored, Backend& backend,
                                                    const LoadOptions& options,
                                                    const ModelSplit& split) {
  if (split.num_ranks() > 1) {
    KVRELAY_ASSIGN_OR_RETURN(LoadedRanks loaded, LoadRanks(stored.config, *stored.weights, options,
                                                           split.RanksFrom(backend)));
    const std::jthread deadline = ExitAfter(
        kConnectTimeout,
        "NCCL has not connected the ranks in time; NCCL_DEBUG=INFO shows how far it gets");
    return PlaceRanks(std::move(loaded), backend, split);
  }
  if (split.num_host_layers >= stored.config.num_layers()) {
    return LoadAndPlace(stored, *split.host, options, ModelSplit{});
  }
  KVRELAY_RETURN_IF_ERROR(CheckSplit(stored.config, split.num_host_layers));
  const auto backend_of = [&](const WeightRequest& request) -> Backend& {
    if (request.owner == kOutputOwner) return backend;
    const int layer = request.owner == kInputOwner ? 0 : request.owner;
    const bool is_on_host = layer < split.num_host_layers ||
                            (request.is_expert && layer < split.num_host_expert_layers);
    return is_on_host ? *split.host : backend;
  };
  KVRELAY_ASSIGN_OR_RETURN(LoadedDecoder loaded,
                           LoadDecoder(stored.config, *stored.weights, options, backend_of));
  if (split.uses_host()) split.host->FinishPacking();
  backend.FinishPacking();
  return PlaceDecoder(std::move(loaded), backend, split);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> LoadModel(StoredModel stored, Backend& backend,
                                                 const LoadOptions& options,
                                                 const ModelSplit& split) {
  const std::string name = stored.path.string();
  try {
    auto model = LoadAndPlace(stored, backend, options, split);
    if (!model.ok()) return Annotate(model.status(), name);
    return model;
  } catch (const std::bad_alloc&) {
    return Annotate(DoesNotFit(backend), name);
  } catch (const std::runtime_error& backend_error) {
    return Error(absl::StatusCode::kFailedPrecondition, name, ": ", backend_error.what());
  }
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options,
                                                 const ModelSplit& split) {
  KVRELAY_ASSIGN_OR_RETURN(StoredModel stored, OpenModel(path, options));
  return LoadModel(std::move(stored), backend, options, split);
}

}  // namespace kvrelay
