// The CUDA runtime's devices, against NVIDIA's own header.
#include "tests/cuda/emulation/device.h"

#include <cstdio>
#include <cstdlib>

namespace kvrelay::emulation {
namespace {

thread_local int current_device = 0;

}  // namespace

void Fail(const std::string& what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what.c_str());
  std::abort();
}

std::unique_lock<std::recursive_mutex> Lock() {
  static auto* const mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

int CurrentDevice() { return current_device; }

}  // namespace kvrelay::emulation

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the emulation"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kvrelay::emulation::kNumDevices;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= kvrelay::emulation::kNumDevices) return cudaErrorInvalidDevice;
  kvrelay::emulation::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "Emulation", .uuid = {{static_cast<char>(device)}}};
  properties->major = 8;
  properties->multiProcessorCount = 4;
  size_t free = 0;
  return cudaMemGetInfo(&free, &properties->totalGlobalMem);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
