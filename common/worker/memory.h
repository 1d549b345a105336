// How much memory a worker's parts may take.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "common/model/load.h"
#include "common/model/model.h"
#include "common/worker/options.h"
#include "kernels/accelerator.h"

namespace kvrelay {

// What is free on a device, as far as --gpu-memory allows.
int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use);

// The memory of that one of these accelerators which has the least to spare.
DeviceMemoryUse FullestDevice(const MemoryLimit& limit, std::span<Backend* const> ranks);

// What must go to the host for the rest of a model to fit on a device, together with its KV, its
// activations and the whole of `draft`, which may be null. Experts go before whole layers do,
// because a token reads few of them. The result has no host yet.
ModelSplit SplitToFit(const WorkerOptions& options, const StoredModel& model,
                      const StoredModel* draft, DeviceMemoryUse use);

// The size of a step for a model, or its first rank, that is wholly on a device. Where no flag says
// otherwise, that is the larger one that keeps a GPU busy, unless its activations would take over
// an eighth of the memory that is left for KV.
StepBudget BudgetOnDevice(const WorkerOptions& options, const StoredModel& model,
                          const StoredModel* draft, const DeviceMemoryUse& use);

// The weights that the host's memory must hold, and cannot drop. `draft` may be null.
// Shared weights count in full, since the other workers may end, or be under another limit.
int64_t ResidentWeightBytes(const WorkerOptions& options, const ModelInfo& model,
                            const ModelInfo* draft);

struct PoolSize {
  int num_pages;         // A draft model's pool has as many.
  int64_t size_bytes;    // Of both pools together.
  int64_t device_bytes;  // The most that one GPU holds of them.
};

// Sizes the pool by --kv-memory. Without that flag, the memory of `device` bounds the KV of its own
// layers and of the draft model, and the container's memory bounds the KV of the other layers. A
// hybrid's pool holds at least one recurrent state and one page.
absl::StatusOr<PoolSize> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                                    const ModelInfo* draft = nullptr,
                                    const std::optional<DeviceMemoryUse>& device = {});

}  // namespace kvrelay
