// The back end for NVIDIA GPUs. docs/gpu.md gives its layouts, and says how far it has been tested.
#pragma once

#include <memory>
#include <string>

#include "kernels/backend.h"

namespace kvrelay {

struct CudaBackendResult {
  std::unique_ptr<Backend> backend;  // null if the device cannot be used
  std::string problem;               // why not
};

// The device is used only after a check of every op against the reference. Ops are queued, and
// Download() waits for them. A failure of the device later on throws std::runtime_error.
CudaBackendResult CreateCudaBackend(int device);

// Whether this build has the back end at all.
bool HasCudaBackend();

}  // namespace kvrelay
