#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "common/worker/options.h"
#include "kernels/accelerator.h"

namespace kvrelay {

class CommunicatorPool;

// What --transport asks for, within the memory that `device` has left, less `promised_bytes`. Null
// if KV is to move over gRPC alone. Logs the choice and its reason.
absl::StatusOr<std::unique_ptr<CommunicatorPool>> OpenLinks(const WorkerOptions& options,
                                                            Accelerator* device, bool is_split,
                                                            int64_t promised_bytes);

}  // namespace kvrelay
