#include "common/model/load.h"

#include <new>

#include "common/base/status.h"
#include "common/model/checkpoint.h"
#include "common/model/config.h"
#include "common/model/decoder.h"
#include "common/model/weights.h"

namespace kvrelay {
namespace {

absl::StatusOr<std::unique_ptr<Model>> LoadOn(StoredModel& stored, Backend& backend,
                                              const LoadOptions& options, const LayerSplit& split) {
  const bool is_all_on_host = split.num_host_layers >= stored.config.num_layers;
  Backend& last = is_all_on_host ? *split.host : backend;
  KVRELAY_ASSIGN_OR_RETURN(DecoderWeights weights,
                           LoadWeights(stored.config, stored.checkpoint, last, options,
                                       is_all_on_host ? LayerSplit{} : split));
  return CreateDecoder(std::move(stored.config), std::move(weights), last);
}

}  // namespace

absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), Cat("cannot read model ", path.string()));
  if (is_folder) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

absl::StatusOr<StoredModel> OpenModel(const std::filesystem::path& path,
                                      const LoadOptions& options) try {
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
  // Before the config: a folder in another format may have none, and its format is the news.
  KVRELAY_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(path));
  KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(folder));
  absl::StatusOr<ModelSizes> sizes = MeasureWeights(config, checkpoint, options.weights);
  if (!sizes.ok()) return Annotate(sizes.status(), path.string());
  return StoredModel{path, std::move(checkpoint), std::move(config), *std::move(sizes)};
} catch (const std::bad_alloc&) {
  return Error(absl::StatusCode::kResourceExhausted, path.string(), ": no memory to read it");
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(StoredModel stored, Backend& backend,
                                                 const LoadOptions& options,
                                                 const LayerSplit& split) {
  const std::string name = stored.path.string();
  try {
    auto model = LoadOn(stored, backend, options, split);
    if (!model.ok()) return Annotate(model.status(), name);
    return model;
  } catch (const std::bad_alloc&) {
    return Annotate(DoesNotFit(backend), name);
  } catch (const std::runtime_error& refusal) {  // of the back end
    return Error(absl::StatusCode::kFailedPrecondition, name, ": ", refusal.what());
  }
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options,
                                                 const LayerSplit& split) {
  KVRELAY_ASSIGN_OR_RETURN(StoredModel stored, OpenModel(path, options));
  return LoadModel(std::move(stored), backend, options, split);
}

}  // namespace kvrelay
