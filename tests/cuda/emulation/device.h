// The emulated GPUs behind the stand-ins for the CUDA runtime, cuBLAS and NCCL. They are harsher
// than real ones: work runs as late as its streams allow, fresh memory is NaN, the host cannot
// touch device memory, and a misuse ends the process with a message.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

namespace kvrelay::emulation {

inline constexpr int kNumDevices = 4;

[[noreturn]] void Fail(const std::string& what);

// Whether KVRELAY_EMULATED_GPU asks for this fault: "absent", "old_driver", "wrong_products",
// "wrong_warpgroups", or a capture that fails at its "launch", "end" or "instantiation", or only on
// GPU 1, "instantiation_on_1". For FP8 there are "ampere", which reports sm_80, "no_cublas_lt",
// "wrong_fp8", and "no_narrow_fp8", which has no algorithm for fewer than 64 outputs.
// emulation/flashinfer.cc describes "flashinfer_refuses", "flashinfer_traps", and those that begin
// with "flashinfer_ignores".
bool HasFault(std::string_view fault);

// What cudaGetLastError() returns next on this thread.
inline thread_local cudaError_t last_error = cudaSuccess;

// One lock covers all of the emulation, and is held while work runs.
std::unique_lock<std::recursive_mutex> Lock();

// The calling thread's current device.
int CurrentDevice();

// Queues `work`, which may touch device memory.
void Enqueue(cudaStream_t stream, std::function<void()> work);
// The same for work that waits on something outside: it is tried until it returns true.
void EnqueueAttempts(cudaStream_t stream, std::function<bool()> attempt);
// The same for a kernel that waits, which a graph may hold.
void EnqueueKernelAttempts(cudaStream_t stream, std::function<bool()> attempt);
// Runs the stream's work until some of it must wait. Does nothing if called from that work.
void Advance(cudaStream_t stream);

// Waits for every stream, as freeing memory does. The caller must not hold the lock.
void SynchronizeAll();

// Fails unless these bytes lie within one live allocation on the current device, or are all mapped
// there by the virtual memory API.
void RequireDeviceMemory(const void* data, size_t size_bytes, const char* what);

// While one of these lives, device memory can be touched. It needs the lock.
class MemoryAccess {
 public:
  MemoryAccess();
  MemoryAccess(const MemoryAccess&) = delete;
  MemoryAccess& operator=(const MemoryAccess&) = delete;
  ~MemoryAccess();
};

// The free memory that all devices share. This and the next function need the lock.
size_t& FreeBytes();
// As mprotect(), for all that the virtual memory API has made accessible.
void ProtectVirtualMemory(int protection);
// Whether that API has made all these bytes accessible on the current device. Takes the lock.
bool IsMapped(const void* data, size_t size_bytes);

// What cuDeviceGetAttribute() says of that API.
inline bool has_virtual_memory = true;

// Totals since the process began.
struct Counts {
  int64_t num_allocations = 0;      // Frees count too.
  int64_t num_kernels_run = 0;      // Outside graphs. Products of cuBLAS count too.
  int64_t num_fp8_products = 0;     // Of cuBLASLt, in graphs too.
  int64_t num_flashinfer_rows = 0;  // Summed over its launches.
  int64_t num_graph_launches = 0;
  int64_t downloaded_bytes = 0;
  int64_t num_drains = 0;  // Waits of the host that left the awaited stream without work.
};

inline Counts counts;

}  // namespace kvrelay::emulation
