#include "kernels/cpu/ceilings.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>

#include "kernels/cpu/targets.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/mapped_memory.h"

namespace kvrelay {
namespace {

using Clock = std::chrono::steady_clock;

// Trials repeat for this long, and the best counts: noise only ever slows one down.
constexpr std::chrono::milliseconds kTrialsTime{400};

constexpr int64_t kRoundsPerTrial = 2'000'000;  // a few milliseconds

constexpr int64_t kMinBufferBytes = int64_t{256} << 20;
constexpr int64_t kMaxBufferBytes = int64_t{1} << 30;
constexpr int kStreamCounts[] = {1, 2, 4, 8};
constexpr int kPrefetchBytes[] = {0, 1024};
// Each thread reads an odd number of these units, so that its streams start in different cache
// sets.
constexpr int64_t kShareUnitBytes = int64_t{8} * 9 * kCacheLineBytes;

// Each thread may have a last-level cache to itself. sysconf() would give the whole socket's.
int64_t BufferBytes(int num_threads) {
  int64_t cache_kib = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> cache_kib;
  return std::clamp(4 * cache_kib * 1024 * num_threads, kMinBufferBytes, kMaxBufferBytes);
}

// The seconds that the threads take for one task each.
template <class Body>
double Time(ThreadPool& pool, const Body& body) {
  const Clock::time_point start = Clock::now();
  pool.Run(pool.num_threads(), [&](int task, int /*thread*/) { body(task); });
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

ArithmeticPeak MeasureArithmeticPeak(const CpuOptions& options, DType inputs) {
  const std::vector<const KernelTable*> tables = SupportedKernels();
  const auto found = std::ranges::find_if(tables, [&](const KernelTable* table) {
    return options.target.empty() || options.target == table->name;
  });
  if (found == tables.end()) return {};
  const KernelTable& kernels = **found;
  ArithmeticPeak peak{.instruction = "f32 FMA"};
  PeakLoop loop = kernels.f32_peak;
  if (inputs == DType::kBF16 && kernels.bf16_peak.run != nullptr) {
    peak.instruction = "bf16 dot";
    loop = kernels.bf16_peak;
  } else if (inputs == DType::kInt8 && kernels.int8_peak.run != nullptr) {
    peak.instruction = "int8 dot";
    loop = kernels.int8_peak;
  }

  ThreadPool pool(options.num_threads);
  const double flops = 1.0 * kRoundsPerTrial * loop.flops_per_round * pool.num_threads();
  const Clock::time_point deadline = Clock::now() + kTrialsTime;
  do {
    peak.flops = std::max(peak.flops, flops / Time(pool, [&](int) { loop.run(kRoundsPerTrial); }));
  } while (Clock::now() < deadline);
  return peak;
}

double MeasureReadBandwidth(int num_threads) {
  const std::vector<const KernelTable*> tables = SupportedKernels();
  if (tables.empty()) return 0;
  const KernelTable& kernels = *tables.front();
  ThreadPool pool(num_threads);
  const int64_t buffer_bytes = BufferBytes(pool.num_threads());
  const int64_t num_units = (buffer_bytes / pool.num_threads() / kShareUnitBytes - 1) | 1;
  const int64_t share_bytes = num_units * kShareUnitBytes;
  const MappedMemory memory(buffer_bytes, MappedMemory::Use::kDense);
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
