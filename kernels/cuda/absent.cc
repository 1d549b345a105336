// For builds without the CUDA toolkit.
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay {

CudaBackendResult CreateCudaBackend(int /*device*/) {
  return {.problem = "this build has no CUDA back end; build it where nvcc is on the path"};
}

bool HasCudaBackend() { return false; }

}  // namespace kvrelay
