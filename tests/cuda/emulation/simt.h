// What kernels/cuda/simt.h gives a kernel, for g++. A block's threads are fibers. Each warp runs
// ahead to the next barrier alone, in a shuffled order, so a missing barrier gives wrong data.
// Races between blocks do not show.
#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "kernels/dtype.h"
#include "tests/cuda/emulation/device.h"
#include "tests/cuda/emulation/fragments.h"

#define KVRELAY_UNROLL
#ifndef __launch_bounds__
#define __launch_bounds__(...)
#endif

// The device runs one kernel at a time.
inline uint3 threadIdx;
inline uint3 blockIdx;

namespace kvrelay::emulation {

// What a lane brings to an operation of its whole warp.
using Offer = std::array<uint32_t, 6>;

void RunGrid(const cuda::LaunchShape& shape, const std::function<void()>& kernel);
void* SharedMemory();
void SyncBlock();
void CopyAsync(void* shared, const void* global);
void AwaitCopies();
// Waits for the warp's other lanes, and returns the offers of all.
const std::array<Offer, cuda::kWarpSize>& MeetWarp(const Offer& offer);
// `operands` are a lane's fragments of the left one and then of the right.
void MultiplyAdd(const Offer& operands, DType dtype, float (&sums)[4]);

}  // namespace kvrelay::emulation

namespace kvrelay::cuda {

template <typename Arguments>
void Launch(void (*kernel)(Arguments), const LaunchShape& shape, const Stream& stream,
            const Arguments& arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  emulation::Enqueue(stream.get(), [=] { emulation::RunGrid(shape, [&] { kernel(arguments); }); });
}

template <typename T>
T* SharedMemory() {
  return static_cast<T*>(emulation::SharedMemory());
}

inline void SyncBlock() { emulation::SyncBlock(); }
using emulation::AwaitCopies;
using emulation::CopyAsync;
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
  emulation::MultiplyAdd({a[0], a[1], a[2], a[3], b[0], b[1]},
                         std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16, c);
}

}  // namespace kvrelay::cuda
