// Loads a model onto its back ends.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "common/model/load.h"
#include "common/model/load_options.h"
#include "common/model/model.h"
#include "kernels/backend.h"

namespace kvrelay {

// The model keeps no file open, and `backend` must outlive it. If `split` gives the host every
// layer, the model is not split: the head is on the host too, and `backend` is not used.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(StoredModel stored, Backend& backend,
                                                 const LoadOptions& options,
                                                 const ModelSplit& split = {});

// Calls OpenModel() and then the function above.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options = {},
                                                 const ModelSplit& split = {});

}  // namespace kvrelay
