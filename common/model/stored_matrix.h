// Puts a matrix on its back ends in the encodings that its checkpoint has, so that no weight
// changes and none takes more room.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>

#include "common/model/planned_decoder.h"
#include "common/model/weight_holders.h"

namespace kvrelay {

absl::Status PackAsStored(const PlannedDecoder& planned, const WeightRequest& request,
                          std::span<const WeightHolder> holders);

// The size of that matrix, without a back end's own padding.
int64_t BytesAsStored(const PlannedDecoder& planned, const WeightRequest& request);

}  // namespace kvrelay
