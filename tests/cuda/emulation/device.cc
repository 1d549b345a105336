// The CUDA runtime's devices, against NVIDIA's own header.
#include "tests/cuda/emulation/device.h"

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace kvrelay::emulation {
namespace {

thread_local int current_device = 0;

}  // namespace

void Fail(const std::string& what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what.c_str());
  std::abort();
}

bool HasFault(std::string_view fault) {
  const char* const asked = std::getenv("KVRELAY_EMULATED_GPU");
  return asked != nullptr && asked == fault;
}

std::unique_lock<std::recursive_mutex> Lock() {
  static auto* const mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

int CurrentDevice() { return current_device; }

}  // namespace kvrelay::emulation

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

using kvrelay::emulation::HasFault;

CUresult cuInit(unsigned /*flags*/) {
  return HasFault("absent") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

cudaError_t cudaGetLastError() {
  return std::exchange(kvrelay::emulation::last_error, cudaSuccess);
}
const char* cudaGetErrorString(cudaError_t) { return "refused by the emulation"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = HasFault("old_driver") ? 11040 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (HasFault("absent")) return cudaErrorNoDevice;
  if (HasFault("old_driver")) return cudaErrorInsufficientDriver;
  *count = kvrelay::emulation::kNumDevices;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= kvrelay::emulation::kNumDevices) return cudaErrorInvalidDevice;
  // A fault inside a kernel makes all later calls fail. The back end begins each with this one.
  if (HasFault("flashinfer_traps") && kvrelay::emulation::counts.num_flashinfer_rows > 0) {
    return cudaErrorIllegalAddress;
  }
  kvrelay::emulation::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "Emulation", .uuid = {{static_cast<char>(device)}}};
  properties->major = HasFault("ampere") ? 8 : 9;
  properties->multiProcessorCount = 4;
  size_t free = 0;
  return cudaMemGetInfo(&free, &properties->totalGlobalMem);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
