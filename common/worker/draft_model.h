#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>

#include "common/model/load.h"
#include "common/worker/options.h"

namespace kvrelay {

struct DraftCheckpoint {
  std::filesystem::path path;
  ModelOutline outline;
};

// Finds --draft-model, if there is one. Refuses one whose vocabulary is not that of the model at
// `path`. Loads no weight of either.
absl::StatusOr<std::optional<DraftCheckpoint>> FindDraftModel(const WorkerOptions& options,
                                                              const std::filesystem::path& path);

}  // namespace kvrelay
