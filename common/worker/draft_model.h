#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "common/model/model.h"
#include "common/worker/options.h"

namespace kvrelay {

// Loads --draft-model onto `backend`, or returns null if there is none. Refuses one whose
// vocabulary is not that of the model in `folder`, which has `vocab_size` logits.
absl::StatusOr<std::unique_ptr<Model>> LoadDraftModel(const WorkerOptions& options,
                                                      const std::filesystem::path& folder,
                                                      int vocab_size, Backend& backend);

}  // namespace kvrelay
