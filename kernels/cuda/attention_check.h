#pragma once

#include <optional>
#include <string>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// Accelerator::CheckAttention() for a back end whose stream has `features`. `warn` may be null.
std::optional<std::string> CheckAttentionKernels(Backend& backend, KernelFeatures& features,
                                                 const AttentionSpec& spec,
                                                 const KvGeometry& geometry, CudaWarner warn);

}  // namespace kvrelay::cuda
