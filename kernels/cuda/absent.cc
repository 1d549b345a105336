// For builds without the CUDA toolkit.
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay {
namespace {

constexpr char kAbsence[] = "this build has no CUDA back end; build it where nvcc is on the path";

}  // namespace

CudaBackendResult CreateCudaBackend(int /*device*/, CudaWarner /*warn*/) {
  return {.problem = kAbsence};
}
bool HasCudaBackend() { return false; }
int CountGpus() { return 0; }
CudaSurvey SurveyCuda() { return {.runtime = {kAbsence}}; }

}  // namespace kvrelay
