#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// For a CudaKvStore on `stream`, which must outlive it. `num_processors` is the device's.
std::unique_ptr<Attention> CreateCudaAttention(const AttentionSpec& spec, const Stream& stream,
                                               int num_processors);

}  // namespace kvrelay::cuda
