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
inline constexpr int kMaxSharedBytes = 99 << 10;  // The most that every GPU gives a block.
inline constexpr int kWarpgroupColumns = 64;      // Of a product in warpgroups.h.

struct LaunchShape {
  dim3 grid;
  int num_threads;  // whole warps
  int shared_bytes = 0;

  bool is_empty() const { return grid.x == 0 || grid.y == 0 || grid.z == 0; }
};

}  // namespace kvrelay::cuda

#ifdef KVRELAY_SIMT_EMULATION
#include KVRELAY_SIMT_EMULATION
#else

#define KVRELAY_PRAGMA(text) _Pragma(#text)
#define KVRELAY_UNROLL KVRELAY_PRAGMA(unroll)
#define KVRELAY_UNROLL_BY(count) KVRELAY_PRAGMA(unroll count)

#include "kernels/cuda/warpgroups.h"

namespace kvrelay::cuda {

// Of the architecture that is being compiled for.
constexpr KernelFeatures kCompiledFeatures = {
#if __CUDA_ARCH__ >= 900
    .starts_early = true,
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    .has_warpgroups = true,
#endif
};

// Whether RoundPairToE4m3() and WidenE4m3Pair() exist.
#if __CUDA_ARCH__ >= 890
inline constexpr bool kHasE4m3Instructions = true;
#else
inline constexpr bool kHasE4m3Instructions = false;
#endif

template <typename Arguments>
void QueueKernel(void (*kernel)(Arguments), const LaunchShape& shape, bool starts_early,
                 const Stream& stream, const Arguments& arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      shape.grid, dim3(shape.num_threads), static_cast<size_t>(shape.shared_bytes), stream.get(),
      &early,     starts_early ? 1U : 0U};
  if (shape.shared_bytes > 48 << 10) {
    KVRELAY_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      shape.shared_bytes));
  }
  KVRELAY_CUDA(cudaLaunchKernelEx(&config, kernel, arguments));
}

// Lets the stream's next kernel start, if LaunchEarly() queued it, once all blocks have called
// this.
__device__ inline void LetNextKernelStart() {
  if constexpr (kCompiledFeatures.starts_early) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ inline void AwaitEarlierKernels() {
  if constexpr (kCompiledFeatures.starts_early) asm volatile("griddepcontrol.wait;" ::: "memory");
}

template <typename T>
__device__ T* SharedMemory() {
  extern __shared__ __align__(1024) uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

__device__ inline void SyncBlock() { __syncthreads(); }

// Starts to copy 16 aligned bytes, or to write zeros in their place unless it `exists`.
__device__ inline void CopyAsync(void* shared, const void* global, bool exists = true) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(exists ? 16 : 0)
               : "memory");
}
// Makes a group of the copies that this thread has started since its last call.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Reads 16 aligned bytes that no kernel writes and that are needed only once, past the caches.
__device__ inline uint4 LoadOnce(const void* global) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(global));
  return words;
}
// The same for 8 bytes.
__device__ inline uint2 LoadHalfOnce(const void* global) {
  uint2 words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(global));
  return words;
}
// Starts to bring the line of this address into the L2 cache.
__device__ inline void Prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Byte i of the result is the byte of `high`:`low` that digit i of `selectors` names, from 0 to 7.
__device__ inline uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selectors) {
  return __byte_perm(low, high, selectors);
}

// One instruction. Results too small for a normal float become 0.
__device__ inline float Exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Rounds to nearest even, and saturates. In both of these, a pair's first element is its low half.
__device__ inline uint16_t RoundPairToE4m3(float first, float second) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
}
// Gives two f16s.
__device__ inline uint32_t WidenE4m3Pair(uint16_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}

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

namespace kvrelay::cuda {

// Queues a kernel, which starts once the stream's earlier work has ended.
template <typename Arguments>
void Launch(void (*kernel)(Arguments), const LaunchShape& shape, const Stream& stream,
            const Arguments& arguments) {
  if (!shape.is_empty()) QueueKernel(kernel, shape, /*starts_early=*/false, stream, arguments);
}

// Queues a kernel that may start while earlier kernels still run, which hides the time between the
// short kernels of a decode step. Each of its threads must call AwaitEarlierKernels(), and until
// then may only read what no kernel writes, such as weights and uploaded lists.
template <typename Arguments>
void LaunchEarly(void (*kernel)(Arguments), const LaunchShape& shape, const Stream& stream,
                 const Arguments& arguments) {
  if (!shape.is_empty()) {
    QueueKernel(kernel, shape, stream.features().starts_early, stream, arguments);
  }
}

}  // namespace kvrelay::cuda
