#pragma once

#include <absl/status/statusor.h>

#include "common/engine/kv_export.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

// Checks the first message of a hand-off, and returns the work that it asks of a model with
// `num_layers`.
absl::StatusOr<ExportRequest> ReadOpen(const v1::PrefillOpen& open, int num_layers);

}  // namespace kvrelay
