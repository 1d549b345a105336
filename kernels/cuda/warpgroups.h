// Hopper's asynchronous matrix products, which four consecutive warps issue together (PTX's wgmma).
// Part of simt.h. Only code for which kCompiledFeatures.has_warpgroups may call these.
#pragma once

#include <cstdint>
#include <type_traits>

namespace kvrelay::cuda {

// The right operand of a product: rows of 64 elements in shared memory, in the 128-byte swizzle.
class SwizzledOperand {
 public:
  // `rows` is aligned to 1,024 bytes.
  __device__ explicit SwizzledOperand(const void* rows)
      : start_(static_cast<uint32_t>(__cvta_generic_to_shared(rows)) >> 4) {}

  // The operand that starts this much later, as counted before the swizzle.
  __device__ SwizzledOperand After(uint32_t offset_bytes) const {
    SwizzledOperand later = *this;
    later.start_ += offset_bytes >> 4;
    return later;
  }

  // PTX's matrix descriptor, with 1,024 bytes from each group of eight rows to the next.
  __device__ uint64_t descriptor() const {
    return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | start_;
  }

 private:
  uint32_t start_;
};

// A barrier for the block, after which products see what its threads have written to shared memory.
__device__ inline void PublishToWarpgroups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// Keeps the compiler from moving any use of `sums` across this point.
template <int kFragments>
__device__ void PinSums(float (&sums)[kFragments][4]) {
  KVRELAY_UNROLL
  for (int i = 0; i < 4 * kFragments; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// A group of products into `sums` starts with this, and ends with CommitWarpgroupProducts().
template <int kFragments>
__device__ void BeginWarpgroupProducts(float (&sums)[kFragments][4]) {
  PinSums(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// For each warp, starts c[16, 64] = a[16, 16] * b[16, 64], plus c if `adds`. `a` and the eight
// fragments of `c` are as in MultiplyAdd(). Either 16 rows of `b` are the operand's rows, or 64 of
// them are its columns. Nothing may touch `a` or `c` until the product has been waited for.
template <typename T, bool kRowsAreColumns>
__device__ void StartWarpgroupProduct(const uint32_t (&a)[4], SwizzledOperand b, bool adds,
                                      float (*c)[4]) {
#define KVRELAY_FRAGMENT(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define KVRELAY_WGMMA(type)                                                                      \
  asm volatile(                                                                                  \
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                                             \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "  \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, " \
      "%36, adds, 1, 1, %38; }"                                                                  \
      : KVRELAY_FRAGMENT(0), KVRELAY_FRAGMENT(1), KVRELAY_FRAGMENT(2), KVRELAY_FRAGMENT(3),      \
        KVRELAY_FRAGMENT(4), KVRELAY_FRAGMENT(5), KVRELAY_FRAGMENT(6), KVRELAY_FRAGMENT(7)       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(adds ? 1 : 0),      \
        "n"(kRowsAreColumns ? 0 : 1))
  if constexpr (std::is_same_v<T, __half>) {
    KVRELAY_WGMMA("f16");
  } else {
    KVRELAY_WGMMA("bf16");
  }
#undef KVRELAY_WGMMA
#undef KVRELAY_FRAGMENT
}

__device__ inline void CommitWarpgroupProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups of products but the latest kPending. The last of them wrote `sums`.
template <int kPending, int kFragments>
__device__ void AwaitWarpgroupProducts(float (&sums)[kFragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  PinSums(sums);
}

}  // namespace kvrelay::cuda
