// The emulated GPU behind the stand-ins for the CUDA runtime and cuBLAS. It is harsher than a real
// one: work runs as late as its streams allow, fresh memory is NaN, the host cannot touch device
// memory, and a misuse ends the process with a message.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace kvrelay::emulation {

[[noreturn]] void Fail(const std::string& what);

// Queues `work`, which may touch device memory.
void Enqueue(cudaStream_t stream, std::function<void()> work);

// Fails unless these bytes lie within one live allocation on the device.
void RequireDeviceMemory(const void* data, size_t size_bytes, const char* what);

}  // namespace kvrelay::emulation
