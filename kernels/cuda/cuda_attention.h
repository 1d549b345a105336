#pragma once

#include <memory>

#include "kernels/attention.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// Attention over a CudaKvStore on `stream`. `uploader` must belong to that stream, and
// `num_processors` is the device's number of multiprocessors.
std::unique_ptr<Attention> CreateCudaAttention(const AttentionSpec& spec, const Stream& stream,
                                               Uploader& uploader, int num_processors);

}  // namespace kvrelay::cuda
