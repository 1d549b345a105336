#include "common/model/load.h"

#include <new>
#include <utility>

#include "common/base/status.h"
#include "common/model/checkpoint.h"
#include "common/model/weight_loader.h"

namespace kvrelay {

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
  // The weights are opened first. A folder in an unsupported format may have no config.json, and
  // the error should then name the format.
  KVRELAY_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(path));
  KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(folder));
  absl::StatusOr<ModelSizes> sizes = MeasureWeights(config, checkpoint, options.weights);
  if (!sizes.ok()) return Annotate(sizes.status(), path.string());
  return StoredModel{path, std::make_unique<Checkpoint>(std::move(checkpoint)), std::move(config),
                     *std::move(sizes)};
} catch (const std::bad_alloc&) {
  return Error(absl::StatusCode::kResourceExhausted, path.string(), ": no memory to read it");
}

}  // namespace kvrelay
