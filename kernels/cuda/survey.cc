#include <exception>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/flashinfer_check.h"
#include "kernels/cuda/flashinfer_kernel.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/nccl_communicator.h"

namespace kvrelay {
namespace {

Finding Find(std::string (*get)()) {
  try {
    return {get(), /*is_usable=*/true};
  } catch (const std::exception& error) {
    return {error.what()};
  }
}

Finding TryDevice(int device) {
  const cuda::DeviceInfo info = cuda::DescribeDevice(device);
  const CudaBackendResult result = CreateCudaBackend(device);
  const std::string facts = info.name + ", sm_" + std::to_string(info.compute_capability) + ", " +
                            std::to_string(info.memory_bytes >> 20) + " MiB";
  if (!result.backend) return {facts + ": " + result.problem};
  if (!cuda::WantsFlashInfer(cuda::ProbeKernelFeatures(device).has_warpgroups)) {
    return {facts, /*is_usable=*/true};
  }
  // Its check needs a model.
  return {facts + "; workers will try FlashInfer " + cuda::FlashInferVersion(), /*is_usable=*/true};
}

}  // namespace

CudaSurvey SurveyCuda() {
  CudaSurvey survey{Find(cuda::RuntimeVersion), Find(cuda::DriverVersion),
                    Find(cuda::Cublas::Version), Find(cuda::NcclVersion)};
  try {
    for (int device = 0; device < cuda::CountDevices(); ++device)
      survey.devices.push_back(TryDevice(device));
  } catch (const std::runtime_error& error) {
    survey.devices.push_back({error.what()});
  }
  return survey;
}

}  // namespace kvrelay
