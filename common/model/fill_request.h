// Puts the weights that a decoder asks for on their back ends.
#pragma once

#include <absl/status/status.h>

#include <span>
#include <string>

#include "common/model/planned_decoder.h"
#include "common/model/weight_cache.h"
#include "common/model/weight_holders.h"

namespace kvrelay {

// Fills `request` without calibration. A matrix that `format` quantises is taken from `cache` if it
// is there under `cache_name`, and is otherwise added to it.
absl::Status FillRequest(const PlannedDecoder& planned, const WeightRequest& request,
                         WeightFormat format, std::span<const WeightHolder> holders,
                         WeightCache& cache, const std::string& cache_name);

// Fills `request` with `matrix`, which was made for it.
absl::Status FillRequest(const WeightRequest& request, const QuantizedMatrix& matrix,
                         std::span<const WeightHolder> holders);

}  // namespace kvrelay
