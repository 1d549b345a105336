// All that kernels need beyond plain C++: launches, shared memory, barriers, shuffles and the
// tensor cores. The tests supply the same names through an emulation, so nothing else is
// conditional.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

inline constexpr int kWarpSize = 32;

struct LaunchShape {
  dim3 grid;
  int num_threads;  // whole warps
  int shared_bytes = 0;
};

}  // namespace kvrelay::cuda

#ifdef KVRELAY_SIMT_EMULATION
#include KVRELAY_SIMT_EMULATION
#else

#define KVRELAY_UNROLL _Pragma("unroll")

namespace kvrelay::cuda {

template <typename Arguments>
void Launch(void (*kernel)(Arguments), const LaunchShape& shape, const Stream& stream,
            const Arguments& arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  const cudaStream_t queue = stream.get();
  if (shape.shared_bytes > 48 << 10) {
    KVRELAY_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      shape.shared_bytes));
  }
  // clang-format off
  kernel<<<shape.grid, shape.num_threads, shape.shared_bytes, queue>>>(arguments);
  // clang-format on
  KVRELAY_CUDA(cudaGetLastError());
}

template <typename T>
__device__ T* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

__device__ inline void SyncBlock() { __syncthreads(); }

// Starts to copy 16 aligned bytes. They have arrived once this thread has called AwaitCopies().
__device__ inline void CopyAsync(void* shared, const void* global) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
}
__device__ inline void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Every lane of the warp must take part in all that follows.
__device__ inline void SyncWarp() { __syncwarp(); }

template <typename T>
__device__ T ShuffleXor(T value, int mask) {
  uint32_t words[sizeof(T) / sizeof(uint32_t)];
  memcpy(words, &value, sizeof value);
  KVRELAY_UNROLL
  for (uint32_t& word : words) word = __shfl_xor_sync(~0U, word, mask);
  memcpy(&value, words, sizeof value);
  return value;
}

// Reads four 8 x 8 matrices of 16-bit elements from shared memory, as PTX's ldmatrix does. Lane
// 8 * m + r names row r of matrix m. Of each, transposed or not, a lane gets the pair at
// (lane / 4, lane % 4 * 2).
template <bool kTransposes>
__device__ void LoadMatrices(const void* row, uint32_t (&pairs)[4]) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
#define KVRELAY_LDMATRIX(how)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (kTransposes) {
    KVRELAY_LDMATRIX(".trans");
  } else {
    KVRELAY_LDMATRIX("");
  }
#undef KVRELAY_LDMATRIX
}

// c[16, 8] += a[16, 16] * b[16, 8], in the fragments of PTX's mma.m16n8k16. With g = lane / 4 and
// t = lane % 4 * 2, a lane holds pairs of neighbours:
//   a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8), along a row
//   b: (t, g), (t + 8, g), down a column
//   c: (g, t), (g + 8, t), along a row
template <typename T>
__device__ void MultiplyAdd(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
#define KVRELAY_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    KVRELAY_MMA("f16");
  } else {
    KVRELAY_MMA("bf16");
  }
#undef KVRELAY_MMA
}

}  // namespace kvrelay::cuda

#endif
