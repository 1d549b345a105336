#pragma once

#include <memory>

#include "kernels/cuda/runtime.h"
#include "kernels/sampler.h"

namespace kvrelay::cuda {

// Only tokens and log-probabilities leave the device. `uploader` must belong to `stream`.
std::unique_ptr<Sampler> CreateCudaSampler(int vocab_size, const Stream& stream,
                                           Uploader& uploader);

}  // namespace kvrelay::cuda
