#include "kernels/cuda/devices.h"

#include <stdexcept>

#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {
namespace {

std::string SpellVersion(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

int CountDevices() {
  int count = 0;  // a failure leaves it unwritten
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    throw std::runtime_error(std::string("no GPU was found (") + cudaGetErrorString(error) + ")");
  }
  return count;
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
