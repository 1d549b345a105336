#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "common/model/load.h"
#include "common/worker/options.h"

namespace kvrelay {

// Opens --draft-model, if there is one. Refuses one whose vocabulary is not that of `model`.
absl::StatusOr<std::optional<StoredModel>> OpenDraftModel(const WorkerOptions& options,
                                                          const StoredModel& model);

}  // namespace kvrelay
