#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "common/worker/options.h"
#include "kernels/backend.h"

namespace kvrelay {

// The back end that the options ask for. Under --device auto, a GPU that is present but unusable is
// an error. Only main() should call this, so that all other code works on any Backend.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const WorkerOptions& options);

}  // namespace kvrelay
