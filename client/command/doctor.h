#pragma once

#include <absl/status/status.h>

namespace kvrelay::command {

// Prints what this machine offers a worker, and why anything is missing.
absl::Status Doctor(bool json);

}  // namespace kvrelay::command
