// Kernels for bytes that have no shape.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"
#include "kernels/mix.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStep = kNumSums * kThreads;

using Piece = Pack<uint64_t, kAccessBytes / sizeof(uint64_t)>;

__device__ int64_t FirstPiece() { return int64_t{blockIdx.x} * kThreads + Thread(); }

unsigned GridFor(int64_t size_bytes) { return BlocksFor(size_bytes, kThreads * kAccessBytes); }

struct SummingWork {
  const Piece* pieces;
  int64_t num_pieces;
  uint64_t* sums;
};

// Each word is mixed with its place, so the order of the sum does not matter.
template <bool kMixes>
__global__ void SumPieces(SummingWork work) {
  uint64_t sum = 0;
  for (int64_t i = FirstPiece(); i < work.num_pieces; i += kStep) {
    const auto piece = Load<Piece>(work.pieces + i);
    sum += kMixes ? Mix(Mix(Mix(i) + piece.at[0]) + piece.at[1]) : piece.at[0] + piece.at[1];
  }
  sum = BlockSum<kWarps>(sum);
  if (Thread() == 0) work.sums[blockIdx.x] = sum;
}

struct FillingWork {
  Piece* pieces;
  int64_t num_pieces;
  uint64_t seed;
};

__global__ void FillWithNoise(FillingWork work) {
  constexpr uint64_t kSignsAndFractions = 0x807F'807F'807F'807F, kExponents = 0x3C00'3C00'3C00'3C00;
  for (int64_t i = FirstPiece(); i < work.num_pieces; i += kStep) {
    const uint64_t bits = Mix(work.seed + i);
    Store(Piece{{(bits & kSignsAndFractions) | kExponents,
                 (Mix(bits) & kSignsAndFractions) | kExponents}},
          work.pieces + i);
  }
}

__global__ void ReportFeatures(KernelFeatures* features) {
  *features = {kCompiledFeatures.starts_early, kCompiledFeatures.has_warpgroups};
}

}  // namespace

KernelFeatures ProbeKernelFeatures(int device) {
  const Stream stream(device);
  const Memory reported = Memory::OnDevice(sizeof(KernelFeatures), stream);
  const Memory copy = Memory::Pinned(sizeof(KernelFeatures), stream);
  Launch(ReportFeatures, {1, kWarpSize}, stream, reported.data<KernelFeatures>());
  stream.Copy(copy.data(), reported.data(), sizeof(KernelFeatures), cudaMemcpyDeviceToHost);
  stream.Wait();
  return *copy.data<KernelFeatures>();
}

int LaunchChecksum(const void* data, int64_t size_bytes, bool mixes, uint64_t* sums,
                   const Stream& stream) {
  const unsigned num_sums = Min<unsigned>(GridFor(size_bytes), kNumSums);
  Launch(mixes ? SumPieces<true> : SumPieces<false>,
         {num_sums, kThreads, kWarps * sizeof(uint64_t)}, stream,
         {static_cast<const Piece*>(data), size_bytes / kAccessBytes, sums});
  return static_cast<int>(num_sums);
}

void LaunchFillWithNoise(void* data, int64_t size_bytes, uint64_t seed, const Stream& stream) {
  Launch(FillWithNoise, {Min<unsigned>(GridFor(size_bytes), kNumSums), kThreads}, stream,
         {static_cast<Piece*>(data), size_bytes / kAccessBytes, seed});
}

}  // namespace kvrelay::cuda
