#pragma once

#include <absl/status/status.h>

#include "client/command/options.h"

namespace kvrelay::command {

// Prints what this machine offers a worker, and why anything is missing. With a target, it also
// prints the state of each worker, and fails if one is down.
absl::Status Doctor(const Options& options);

}  // namespace kvrelay::command
