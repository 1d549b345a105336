#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// For a CudaKvStore on `stream`. `uploader` is of that stream, and `num_processors` the device's.
std::unique_ptr<Attention> CreateCudaAttention(const AttentionSpec& spec, const Stream& stream,
                                               Uploader& uploader, int num_processors);

}  // namespace kvrelay::cuda
