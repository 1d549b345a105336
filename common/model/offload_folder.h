// Packed weights as files that are mapped read-only, so that the system can drop their pages and
// read them again. docs/offload.md describes the folder.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <filesystem>
#include <memory>

#include "common/base/clock.h"
#include "kernels/weight_store.h"

namespace kvrelay {

// Creates the folder. Any number of processes may share it; each waits at most `timeout` for
// another to write one matrix.
absl::StatusOr<std::unique_ptr<WeightStore>> OpenOffloadFolder(
    const std::filesystem::path& folder, Duration timeout = std::chrono::minutes(10));

}  // namespace kvrelay
