#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// `stream` and `uploader` must be those of `backend`, and all must outlive the result.
std::unique_ptr<ExpertMixer> CreateCudaExpertMixer(const std::vector<ExpertLayer>& layers,
                                                   const Stream& stream, Uploader& uploader);

}  // namespace kvrelay::cuda
