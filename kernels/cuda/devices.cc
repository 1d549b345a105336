#include "kernels/cuda/devices.h"

#include <cuda.h>

#include <cstdlib>
#include <stdexcept>

#include "kernels/cuda/runtime.h"
#include "kernels/cuda/shared_library.h"

namespace kvrelay::cuda {
namespace {

std::string SpellVersion(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

// The runtime cannot tell: it gives one error both for an old driver and for none.
bool IsGpuPresent() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  try {
    const CUresult result =
        SharedLibrary("libcuda.so.1", "cuInit").Find<decltype(cuInit)>("cuInit")(0);
    return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY;
  } catch (const std::runtime_error&) {
    return false;
  }
}

int CountDevices() {
  int count = 0;  // a failure leaves it unwritten
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  const std::string cause = cudaGetErrorString(error);
  if (!IsGpuPresent()) throw std::runtime_error("no GPU was found (" + cause + ")");
  if (error == cudaErrorInsufficientDriver) {
    throw std::runtime_error("NVIDIA's driver is for CUDA " + DriverVersion() +
                             ", and this build needs one for CUDA " + RuntimeVersion() +
                             "; update the driver");
  }
  throw std::runtime_error("CUDA does not start (" + cause + ")");
}

DeviceInfo DescribeDevice(int device) {
  if (const int count = CountDevices(); device >= count) {
    throw std::runtime_error("there is no GPU " + std::to_string(device) + " among the " +
                             std::to_string(count) + " found");
  }
  cudaDeviceProp properties{};
  KVRELAY_CUDA(cudaGetDeviceProperties(&properties, device));
  std::string uuid;
  for (const unsigned char byte : properties.uuid.bytes) {
    for (const int digit : {byte / 16, byte % 16}) uuid += "0123456789abcdef"[digit];
  }
  return {properties.name, uuid, 10 * properties.major + properties.minor,
          properties.multiProcessorCount, static_cast<int64_t>(properties.totalGlobalMem)};
}

std::string DriverVersion() {
  int version = 0;
  KVRELAY_CUDA(cudaDriverGetVersion(&version));
  if (version == 0) throw std::runtime_error("NVIDIA's driver is not installed");
  return SpellVersion(version);
}

// It is linked statically.
std::string RuntimeVersion() { return SpellVersion(CUDART_VERSION); }

}  // namespace kvrelay::cuda
