#include "common/model/load.h"

#include <new>

#include "common/base/status.h"
#include "common/model/checkpoint.h"
#include "common/model/config.h"
#include "common/model/decoder.h"
#include "common/model/weights.h"

namespace kvrelay {
namespace {

absl::StatusOr<std::unique_ptr<Model>> Load(DecoderConfig config, const Checkpoint& checkpoint,
                                            Backend& backend, const LoadOptions& options,
                                            const SplitChooser& choose_split) {
  LayerSplit split;
  if (choose_split) {
    KVRELAY_ASSIGN_OR_RETURN(const ModelSizes sizes,
                             MeasureWeights(config, checkpoint, options.weights));
    KVRELAY_ASSIGN_OR_RETURN(split, choose_split(config, sizes));
  }
  const bool is_all_on_host = split.num_host_layers >= config.num_layers;
  Backend& last = is_all_on_host ? *split.host : backend;
  KVRELAY_ASSIGN_OR_RETURN(
      DecoderWeights weights,
      LoadWeights(config, checkpoint, last, options, is_all_on_host ? LayerSplit{} : split));
  return CreateDecoder(std::move(config), std::move(weights), last);
}

}  // namespace

absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), Cat("cannot read model ", path.string()));
  if (is_folder) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

absl::StatusOr<ModelOutline> MeasureModel(const std::filesystem::path& path,
                                          const LoadOptions& options) {
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
  KVRELAY_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(folder, options.max_context));
  absl::StatusOr<ModelSizes> sizes = MeasureWeights(config, checkpoint, options.weights);
  if (!sizes.ok()) return Annotate(sizes.status(), path.string());
  return ModelOutline{std::move(config), *std::move(sizes)};
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options,
                                                 const SplitChooser& choose_split) {
  try {
    KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
    // Before the config: a folder in another format may have none, and its format is the news.
    KVRELAY_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
    KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(folder, options.max_context));
    auto model = Load(std::move(config), checkpoint, backend, options, choose_split);
    if (!model.ok()) return Annotate(model.status(), path.string());
    return model;
  } catch (const std::bad_alloc&) {
    return Annotate(DoesNotFit(backend), path.string());
  } catch (const std::runtime_error& refusal) {  // of the back end
    return Error(absl::StatusCode::kFailedPrecondition, path.string(), ": ", refusal.what());
  }
}

}  // namespace kvrelay
