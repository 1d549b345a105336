#pragma once

#include <memory>

#include "kernels/cuda/runtime.h"
#include "kernels/recurrence.h"

namespace kvrelay::cuda {

// It works on a CudaStateStore. Throws std::runtime_error if the keys are too large.
std::unique_ptr<Recurrence> CreateCudaRecurrence(const RecurrentShape& shape, const Stream& stream,
                                                 Uploader& uploader);

}  // namespace kvrelay::cuda
