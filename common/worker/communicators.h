#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

#include "common/worker/options.h"
#include "kernels/backend.h"

namespace kvrelay {

class CommunicatorPool;

// Sets up the NCCL transport that --transport asks for, within the free memory of each of `ranks`
// less `promised_bytes`. Returns null if KV is to move over gRPC alone. Logs the choice and its
// reason.
absl::StatusOr<std::unique_ptr<CommunicatorPool>> OpenCommunicatorPool(
    const WorkerOptions& options, std::span<Backend* const> ranks, bool is_split,
    int64_t promised_bytes);

}  // namespace kvrelay
