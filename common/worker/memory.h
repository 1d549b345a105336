// How much memory a worker's parts may take.
#pragma once

#include <absl/status/statusor.h>

#include "common/model/config.h"
#include "common/worker/options.h"
#include "kernels/accelerator.h"

namespace kvrelay {

// What is free on a device, as far as --gpu-memory allows.
int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use);

// How many of a model's last layers a device has room for, with their KV and all else that it
// needs.
int CountFittingLayers(const WorkerOptions& options, const DecoderConfig& config,
                       const ModelSizes& sizes, DeviceMemoryUse use);

// The weights that the host's memory must hold, and cannot drop.
int64_t ResidentWeightBytes(const WorkerOptions& options, const ModelInfo& model);

// The pages of a pool: as --kv-memory says or, without it, as the memory of `device` allows for
// its layers, and the container's for the others.
absl::StatusOr<int> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                               const std::optional<DeviceMemoryUse>& device = {});

}  // namespace kvrelay
