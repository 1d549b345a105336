// How much memory a worker's parts may take.
#pragma once

#include <absl/status/statusor.h>

#include "common/worker/options.h"
#include "kernels/accelerator.h"

namespace kvrelay {

// What is free on a device, as far as --gpu-memory allows.
int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use);

// The pages of a pool: as --kv-memory says or, without it, as the memory of `device` allows or, if
// there is none, the container's.
absl::StatusOr<int> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                               const std::optional<DeviceMemoryUse>& device = {});

}  // namespace kvrelay
