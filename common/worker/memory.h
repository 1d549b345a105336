// How much memory a worker's parts may take.
#pragma once

#include <absl/status/statusor.h>

#include "common/model/load.h"
#include "common/worker/options.h"
#include "kernels/accelerator.h"

namespace kvrelay {

// What is free on a device, as far as --gpu-memory allows.
int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use);

// How many of a model's last layers a device has room for, with their KV, all of `draft` unless
// that is null, and all else that it needs.
int CountFittingLayers(const WorkerOptions& options, const StoredModel& model,
                       const StoredModel* draft, DeviceMemoryUse use);

// The weights that the host's memory must hold, and cannot drop. `draft` may be null.
int64_t ResidentWeightBytes(const WorkerOptions& options, const ModelInfo& model,
                            const ModelInfo* draft);

struct PoolSize {
  int num_pages;       // of the model, and as many of a draft model
  int64_t size_bytes;  // of both
};

// As --kv-memory says or, without it, as the memory of `device` allows for its layers and the draft
// model, and the container's for the others.
absl::StatusOr<PoolSize> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                                    const ModelInfo* draft = nullptr,
                                    const std::optional<DeviceMemoryUse>& device = {});

}  // namespace kvrelay
