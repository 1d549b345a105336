#include "common/model/load.h"

#include <new>

#include "common/base/status.h"
#include "common/model/checkpoint.h"
#include "common/model/config.h"
#include "common/model/decoder.h"
#include "common/model/weights.h"

namespace kvrelay {

absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), Cat("cannot read model ", path.string()));
  if (is_folder) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options) {
  try {
    KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path folder, ModelFolder(path));
    // Before the config: a folder in another format may have none, and its format is the news.
    KVRELAY_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
    KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(folder, options.max_context));
    absl::StatusOr<DecoderWeights> weights = LoadWeights(config, checkpoint, backend, options);
    if (!weights.ok()) return Annotate(weights.status(), path.string());
    return CreateDecoder(std::move(config), *std::move(weights), backend);
  } catch (const std::bad_alloc&) {
    return Error(absl::StatusCode::kResourceExhausted, path.string(),
                 " does not fit in the memory of ", backend.name(),
                 "; free some, or choose a smaller model");
  } catch (const std::runtime_error& refusal) {  // of the back end
    return Error(absl::StatusCode::kFailedPrecondition, path.string(), ": ", refusal.what());
  }
}

}  // namespace kvrelay
