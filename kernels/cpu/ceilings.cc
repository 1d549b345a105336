#include "kernels/cpu/ceilings.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "kernels/cpu/targets.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/mapped_memory.h"

namespace kvrelay {
namespace {

using Clock = std::chrono::steady_clock;

// Trials repeat for this long, and the best counts: noise only ever slows one down.
constexpr std::chrono::milliseconds kTrialsTime{400};

constexpr int64_t kRoundsPerTrial = 2'000'000;  // a few milliseconds

constexpr int64_t kBufferBytes = int64_t{512} << 20;
constexpr int kStreamCounts[] = {1, 2, 4, 8};
constexpr int kPrefetchBytes[] = {0, 1024};
// A share holds an odd number of these. Its streams then start in different cache sets.
constexpr int64_t kShareUnitBytes = int64_t{8} * 9 * kCacheLineBytes;

// The seconds that the threads take for one task each.
template <class Body>
double Time(ThreadPool& pool, const Body& body) {
  const Clock::time_point start = Clock::now();
  pool.Run(pool.num_threads(), [&](int task, int /*thread*/) { body(task); });
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

double MeasureFmaPeak(int num_threads) {
  const std::vector<const KernelTable*> tables = SupportedKernels();
  if (tables.empty()) return 0;
  const KernelTable& kernels = *tables.front();
  ThreadPool pool(num_threads);
  const double flops = 1.0 * kRoundsPerTrial * kernels.flops_per_round * pool.num_threads();

  double best = 0;
  const Clock::time_point deadline = Clock::now() + kTrialsTime;
  do {
    const double seconds =
        Time(pool, [&](int) { kernels.spin_multiply_adds(kRoundsPerTrial, 0.5F); });
    best = std::max(best, flops / seconds);
  } while (Clock::now() < deadline);
  return best;
}

double MeasureReadBandwidth(int num_threads) {
  const std::vector<const KernelTable*> tables = SupportedKernels();
  if (tables.empty()) return 0;
  const KernelTable& kernels = *tables.front();
  ThreadPool pool(num_threads);
  const int64_t num_units = (kBufferBytes / pool.num_threads() / kShareUnitBytes - 1) | 1;
  const int64_t share_bytes = num_units * kShareUnitBytes;
  const MappedMemory memory(kBufferBytes, MappedMemory::Use::kDense);
  const auto share = [&](int task) {
    return std::span(memory.data() + task * share_bytes, share_bytes);
  };
  // Unwritten pages would all be one cached page of zeros.
  pool.Run(pool.num_threads(),
           [&](int task, int /*thread*/) { std::memset(share(task).data(), 1, share_bytes); });

  double best = 0;
  const Clock::time_point deadline = Clock::now() + kTrialsTime / 2;
  do {
    for (const int num_streams : kStreamCounts) {
      for (const int prefetch_bytes : kPrefetchBytes) {
        const double seconds = Time(pool, [&](int task) {
          kernels.read_streams(share(task), num_streams, prefetch_bytes);
        });
        best = std::max(best, 1.0 * share_bytes * pool.num_threads() / seconds);
      }
    }
  } while (Clock::now() < deadline);
  return best;
}

}  // namespace kvrelay
