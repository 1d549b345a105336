// Puts the weights that a decoder asks for on a back end.
#pragma once

#include <absl/status/status.h>

#include <string>

#include "common/model/planned_decoder.h"
#include "common/model/weight_cache.h"
#include "kernels/backend.h"

namespace kvrelay {

// Fills `request` without calibration. A matrix that `format` quantises is taken from `cache` if it
// is there under `cache_name`, and is otherwise added to it.
absl::Status FillRequest(const PlannedDecoder& planned, const WeightRequest& request,
                         WeightFormat format, Backend& backend, WeightCache& cache,
                         const std::string& cache_name);

// Fills `request` with `matrix`, which was made for it.
absl::Status FillRequest(const WeightRequest& request, const QuantizedMatrix& matrix,
                         Backend& backend);

}  // namespace kvrelay
