// What kernels/cuda/simt.h gives a kernel, for g++. A block's threads are fibers. Each warp runs
// ahead to the next barrier alone, in a shuffled order, so a missing barrier gives wrong data.
// Races between blocks do not show.
#pragma once

#include <cuda_fp8.h>

#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "kernels/dtype.h"
#include "tests/cuda/emulation/device.h"
#include "tests/cuda/emulation/fragments.h"

#define KVRELAY_UNROLL
#define KVRELAY_UNROLL_BY(count)
#ifndef __launch_bounds__
#define __launch_bounds__(...)
#endif

// The device runs one kernel at a time.
inline uint3 threadIdx;
inline uint3 blockIdx;

namespace kvrelay::emulation {

// What a lane brings to an operation of its whole warp.
using Offer = std::array<uint32_t, 6>;

void RunGrid(const cuda::LaunchShape& shape, bool starts_early,
             const std::function<void()>& kernel);
void* SharedMemory();
void SyncBlock();
void AwaitEarlierKernels();
void CopyAsync(void* shared, const void* global, bool exists = true);
void CommitCopies();
void AwaitCopies(int num_pending);
// Waits for the warp's other lanes, and returns the offers of all.
const std::array<Offer, cuda::kWarpSize>& MeetWarp(const Offer& offer);
// `operands` are a lane's fragments of the left one and then of the right.
void MultiplyAdd(const Offer& operands, DType dtype, float (&sums)[4]);

// A lane's part in one of Hopper's asynchronous products, as kernels/cuda/warpgroups.h describes
// it.
struct WarpgroupProduct {
  const uint32_t* left;
  int right_offset;  // In shared memory, in bytes.
  float* sums;
  DType dtype;
  bool rows_are_columns;
  bool adds;
};

void StartWarpgroupProduct(const WarpgroupProduct& product);
void CommitWarpgroupProducts();
void AwaitWarpgroupProducts(int num_pending);

}  // namespace kvrelay::emulation

namespace kvrelay::cuda {

constexpr KernelFeatures kCompiledFeatures = {.starts_early = true, .has_warpgroups = true};
inline constexpr bool kHasE4m3Instructions = true;

template <typename T>
constexpr DType kDTypeOf = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;

template <typename Arguments>
void QueueKernel(void (*kernel)(Arguments), const LaunchShape& shape, bool starts_early,
                 const Stream& stream, const Arguments& arguments) {
  emulation::Enqueue(stream.get(),
                     [=] { emulation::RunGrid(shape, starts_early, [&] { kernel(arguments); }); });
}

inline void LetNextKernelStart() {}
using emulation::AwaitEarlierKernels;

template <typename T>
T* SharedMemory() {
  return static_cast<T*>(emulation::SharedMemory());
}

inline void SyncBlock() { emulation::SyncBlock(); }
using emulation::CommitCopies;
using emulation::CopyAsync;
template <int kPending>
void AwaitCopies() {
  emulation::AwaitCopies(kPending);
}

inline uint4 LoadOnce(const void* global) { return *static_cast<const uint4*>(global); }
inline uint2 LoadHalfOnce(const void* global) { return *static_cast<const uint2*>(global); }
inline void Prefetch(const void* /*global*/) {}
inline float Exp2(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

inline uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// These are NVIDIA's own host versions of the two instructions.
inline uint16_t RoundPairToE4m3(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}
inline uint32_t WidenE4m3Pair(uint16_t codes) {
  const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return halves.x | uint32_t{halves.y} << 16;
}

inline void SyncWarp() { emulation::MeetWarp({}); }

template <typename T>
T ShuffleXor(T value, int mask) {
  emulation::Offer offer{};
  static_assert(sizeof value <= sizeof offer);
  std::memcpy(offer.data(), &value, sizeof value);
  const auto& offers = emulation::MeetWarp(offer);
  std::memcpy(&value, offers[threadIdx.x % kWarpSize ^ mask].data(), sizeof value);
  return value;
}

template <bool kTransposes>
void LoadMatrices(const void* row, uint32_t (&pairs)[4]) {
  const uint4 own = *static_cast<const uint4*>(row);
  const auto& rows = emulation::MeetWarp({own.x, own.y, own.z, own.w});
  for (int m = 0; m < 4; ++m) {
    pairs[m] = 0;
    for (int i = 0; i < 2; ++i) {
      const auto [r, c] = emulation::MatrixElement(threadIdx.x % kWarpSize, i, kTransposes);
      pairs[m] |= (rows[8 * m + r][c / 2] >> c % 2 * 16 & 0xFFFF) << i * 16;
    }
  }
}

template <typename T>
void MultiplyAdd(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  emulation::MultiplyAdd({a[0], a[1], a[2], a[3], b[0], b[1]}, kDTypeOf<T>, c);
}

struct SwizzledOperand {
  explicit SwizzledOperand(const void* rows)
      : offset(static_cast<int>(static_cast<const char*>(rows) - SharedMemory<char>())) {
    if (offset % 1024 != 0) emulation::Fail("a swizzled operand is misaligned");
  }

  SwizzledOperand After(uint32_t offset_bytes) const {
    SwizzledOperand later = *this;
    later.offset += static_cast<int>(offset_bytes);
    return later;
  }

  int offset;
};

inline void PublishToWarpgroups() { SyncBlock(); }

template <int kFragments>
void BeginWarpgroupProducts(float (&/*sums*/)[kFragments][4]) {}

template <typename T, bool kRowsAreColumns>
void StartWarpgroupProduct(const uint32_t (&a)[4], SwizzledOperand b, bool adds, float (*c)[4]) {
  emulation::StartWarpgroupProduct({a, b.offset, *c, kDTypeOf<T>, kRowsAreColumns, adds});
}

using emulation::CommitWarpgroupProducts;

template <int kPending, int kFragments>
void AwaitWarpgroupProducts(float (&/*sums*/)[kFragments][4]) {
  emulation::AwaitWarpgroupProducts(kPending);
}

}  // namespace kvrelay::cuda
