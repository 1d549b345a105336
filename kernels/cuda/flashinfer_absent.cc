// For a build without FlashInfer's headers.
#include "kernels/cuda/flashinfer_kernel.h"

namespace kvrelay::cuda {

const char* FlashInferVersion() { return nullptr; }

cudaError_t LaunchFlashInfer(const FlashInferCall& /*call*/, cudaStream_t /*stream*/) {
  return cudaErrorNotSupported;
}

}  // namespace kvrelay::cuda
