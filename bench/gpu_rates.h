#pragma once

#include <absl/status/status.h>

#include "common/model/config.h"

namespace kvrelay {

// Prints the rates of a model of this shape on GPU 0, and of moving its KV, beside the device's
// ceilings. Formats that do not fit the device are passed over. Throws as a Backend does.
absl::Status PrintGpuRates(const DecoderConfig& config);

}  // namespace kvrelay
