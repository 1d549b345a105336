// What kernels/cuda/simt.h gives a kernel, for g++. A block's threads are fibers. Each warp runs
// ahead to the next barrier alone, in a shuffled order, so a missing barrier gives wrong data.
// Races between blocks do not show.
#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "tests/cuda/emulation/device.h"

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
// Waits for the warp's other lanes, and returns the offers of all.
const std::array<Offer, cuda::kWarpSize>& MeetWarp(const Offer& offer);

}  // namespace kvrelay::emulation

namespace kvrelay::cuda {

template <typename Arguments>
void Launch(void (*kernel)(Arguments), const LaunchShape& shape, const Stream& stream,
            const Arguments& arguments) {
  emulation::Enqueue(stream.get(), [=] { emulation::RunGrid(shape, [&] { kernel(arguments); }); });
}

template <typename T>
T* SharedMemory() {
  return static_cast<T*>(emulation::SharedMemory());
}

inline void SyncBlock() { emulation::SyncBlock(); }
inline void SyncWarp() { emulation::MeetWarp({}); }

inline float ShuffleXor(float value, int mask) {
  emulation::Offer offer{};
  std::memcpy(offer.data(), &value, sizeof value);
  const auto& offers = emulation::MeetWarp(offer);
  std::memcpy(&value, offers[threadIdx.x % kWarpSize ^ mask].data(), sizeof value);
  return value;
}

// From the tables of PTX's mma.m16n8k16: which lane and register hold an element of each operand.
template <typename T>
void MultiplyAdd(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  const auto& offers = emulation::MeetWarp({a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto element = [&](int line, int k, int index) {
    const uint16_t bits = offers[line * 4 + k % 8 / 2][index] >> k % 2 * 16;
    T value;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof bits);
    return static_cast<float>(value);
  };
  const int lane = threadIdx.x % kWarpSize;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, col = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      c[i] += element(row % 8, k, row / 8 + k / 8 * 2) * element(col, k, 4 + k / 8);
  }
}

}  // namespace kvrelay::cuda
