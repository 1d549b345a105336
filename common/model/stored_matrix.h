// Puts a matrix on a back end in the encodings that its checkpoint has, so that no weight changes
// and none takes more room.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>

#include "common/model/planned_decoder.h"
#include "kernels/backend.h"

namespace kvrelay {

// If the request's tensors are not all stored alike, the result is a StackedMatrix.
absl::StatusOr<std::unique_ptr<Matrix>> PackAsStored(const PlannedDecoder& planned,
                                                     const WeightRequest& request,
                                                     Backend& backend);

// The size of that matrix, without a back end's own padding.
int64_t BytesAsStored(const PlannedDecoder& planned, const WeightRequest& request);

}  // namespace kvrelay
