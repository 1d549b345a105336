#include "kernels/cuda/ceilings.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>

#include "kernels/cuda/cublas.h"

namespace kvrelay::cuda {
namespace {

constexpr int kRounds = 3;
constexpr int kRepeats = 8;
constexpr int64_t kMaxCopyBytes = 256 << 20;

// How often a second the work that `issue` queues is done, at best.
template <typename Issue>
double BestRate(const Stream& stream, Issue issue) {
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    stream.Wait();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kRepeats; ++i) issue();
    stream.Wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, kRepeats / elapsed.count());
  }
  return best;
}

// Two square matrices of bf16 and their product of f32 take eight bytes for each place.
double MeasureFlops(const Memory& memory, const Stream& stream) {
  const int64_t side = std::bit_floor(static_cast<uint64_t>(std::sqrt(memory.size_bytes() / 8)));
  const int64_t matrix_bytes = 2 * side * side;
  const int size = static_cast<int>(side);
  const Rows x{memory.data(), size, size, side, DType::kBF16};
  const Rows weights{memory.data() + matrix_bytes, size, size, side, DType::kBF16};
  const Rows out{memory.data() + 2 * matrix_bytes, size, size, side, DType::kF32};
  const Cublas cublas(stream);
  return static_cast<double>(matrix_bytes * side) *
         BestRate(stream, [&] { cublas.Multiply(x, weights, size, /*adds=*/false, out); });
}

}  // namespace

DeviceCeilings MeasureCeilings(int64_t size_bytes, const Stream& stream) {
  size_bytes = RoundUp(size_bytes, kAccessBytes);
  const Memory memory = Memory::OnDevice(size_bytes, stream);
  const Memory sums = Memory::OnDevice(kNumSums * sizeof(uint64_t), stream);
  const Memory host = Memory::Pinned(std::min(size_bytes, kMaxCopyBytes), stream);
  // Zeros would draw less power, and let the device run faster than it does on real weights.
  LaunchFillWithNoise(memory.data(), size_bytes, /*seed=*/1, stream);
  const auto copy_rate = [&](void* to, const void* from, cudaMemcpyKind kind) {
    return static_cast<double>(host.size_bytes()) *
           BestRate(stream, [&] { stream.Copy(to, from, host.size_bytes(), kind); });
  };
  const auto read = [&] {
    LaunchChecksum(memory.data(), size_bytes, /*mixes=*/false, sums.data<uint64_t>(), stream);
  };

  DeviceCeilings ceilings;
  ceilings.read_bytes_per_s = static_cast<double>(size_bytes) * BestRate(stream, read);
  ceilings.download_bytes_per_s = copy_rate(host.data(), memory.data(), cudaMemcpyDeviceToHost);
  ceilings.upload_bytes_per_s = copy_rate(memory.data(), host.data(), cudaMemcpyHostToDevice);
  ceilings.flops = MeasureFlops(memory, stream);
  return ceilings;
}

}  // namespace kvrelay::cuda
