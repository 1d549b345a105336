// The start-up check that alone may switch FlashInfer's kernel on.
#pragma once

#include <optional>
#include <string>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// Whether this build and the environment variable KVRELAY_FLASHINFER let the kernel be tried. If
// our kernel for Hopper would otherwise serve, that takes the value `always`.
bool WantsFlashInfer(bool would_displace_warpgroups);

// Compares the kernel with ours, which must have passed their own check, and adds the shape to
// `features` if they agree. If not, it tells `warn`, which may be null. It returns a fault only if
// the kernel has left the device unusable.
std::optional<std::string> CheckFlashInfer(Backend& backend, KernelFeatures& features,
                                           const AttentionShape& shape, float tolerance,
                                           CudaWarner warn);

}  // namespace kvrelay::cuda
