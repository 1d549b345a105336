// The CUDA runtime's memory. The devices of a process share one arena.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "tests/cuda/emulation/device.h"

namespace kvrelay::emulation {
namespace {

constexpr size_t kAddressBytes = size_t{256} << 30;
constexpr size_t kMemoryBytes = size_t{12} << 30;
constexpr size_t kAlignment = 256;  // also the least gap after an allocation
constexpr size_t kMaxPoisonedBytes = 4 << 20;
constexpr size_t kHugePageBytes = 2 << 20;
constexpr char kPoison = -1;  // NaN in every float type
constexpr int kPinned = -1;

struct Allocation {
  size_t size_bytes;
  int place;  // a device, or kPinned
};

// In huge pages, since protecting it takes time for each page.
char* MapArena() {
  auto* const mapping =
      static_cast<char*>(mmap(nullptr, kAddressBytes + 2 * kHugePageBytes, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (mapping == MAP_FAILED) Fail("cannot map device memory");
  madvise(mapping, kAddressBytes, MADV_HUGEPAGE);
  return mapping + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
}

struct Arena {
  char* const start = MapArena();
  size_t used_bytes = 0;  // addresses are never used again, so a stale pointer stays wrong
  size_t free_bytes = kMemoryBytes;
  int num_accesses = 0;
  std::map<const char*, Allocation> allocations;

  void Protect(int protection) const {
    if (mprotect(start, (used_bytes / kHugePageBytes + 1) * kHugePageBytes, protection) != 0) {
      Fail("cannot protect device memory");
    }
  }
};

Arena& TheArena() {
  static auto* const arena = new Arena;
  return *arena;
}

bool LiesIn(int place, const void* data, size_t size_bytes) {
  const auto lock = Lock();
  const auto* first = static_cast<const char*>(data);
  auto found = TheArena().allocations.upper_bound(first);
  if (found == TheArena().allocations.begin()) return false;
  const auto& [start, allocation] = *--found;
  return allocation.place == place && first + size_bytes <= start + allocation.size_bytes;
}

void Note(void* data, size_t size_bytes, int place) {
  std::memset(data, kPoison, std::min(size_bytes, kMaxPoisonedBytes));
  TheArena().allocations[static_cast<char*>(data)] = {size_bytes, place};
  ++counts.num_allocations;
}

size_t Forget(void* data, int place) {
  const auto node = TheArena().allocations.extract(static_cast<char*>(data));
  if (!node || node.mapped().place != place) Fail("what was freed is no such allocation");
  ++counts.num_allocations;
  return node.mapped().size_bytes;
}

}  // namespace

MemoryAccess::MemoryAccess() {
  if (TheArena().num_accesses++ > 0) return;
  TheArena().Protect(PROT_READ | PROT_WRITE);
  ProtectVirtualMemory(PROT_READ | PROT_WRITE);
}

MemoryAccess::~MemoryAccess() {
  if (--TheArena().num_accesses > 0) return;
  TheArena().Protect(PROT_NONE);
  ProtectVirtualMemory(PROT_NONE);
}

size_t& FreeBytes() { return TheArena().free_bytes; }

void RequireDeviceMemory(const void* data, size_t size_bytes, const char* what) {
  if (!LiesIn(CurrentDevice(), data, size_bytes) && !IsMapped(data, size_bytes))
    Fail(std::string(what) + " is not within device memory");
}

}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = Lock();
  *free = TheArena().free_bytes;
  *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t size) {
  const auto lock = Lock();
  Arena& arena = TheArena();
  const size_t span = (size + 2 * kAlignment - 1) / kAlignment * kAlignment;
  if (size > arena.free_bytes || span > kAddressBytes - arena.used_bytes)
    return cudaErrorMemoryAllocation;
  char* const start = arena.start + arena.used_bytes;
  arena.used_bytes += span;
  arena.free_bytes -= size;
  const MemoryAccess access;
  Note(*data = start, size, CurrentDevice());
  std::memset(start + size, kPoison, kAlignment);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  SynchronizeAll();
  const auto lock = Lock();
  const size_t size = Forget(data, CurrentDevice());
  TheArena().free_bytes += size;
  const MemoryAccess access;
  const char* const end = static_cast<char*>(data) + size;
  if (std::count(end, end + kAlignment, kPoison) != kAlignment)
    Fail("a kernel wrote past the end of an allocation");
  std::memset(data, kPoison, std::min(size, kMaxPoisonedBytes));
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t size) {
  const auto lock = Lock();
  Note(*data = new char[size], size, kPinned);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  SynchronizeAll();
  const auto lock = Lock();
  Forget(data, kPinned);
  delete[] static_cast<char*>(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) {
    RequireDeviceMemory(from, size, "the source of a copy");
    RequireDeviceMemory(to, size, "the target of a copy");
    Enqueue(stream, [=] { std::memcpy(to, from, size); });
    return cudaSuccess;
  }
  if (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost)
    Fail("a copy of a kind that is not emulated");
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  RequireDeviceMemory(is_upload ? to : from, size, "the device's side of a copy");
  if (!LiesIn(kPinned, is_upload ? from : to, size))
    Fail("the host's side of a copy is not within pinned memory");
  EnqueueAttempts(stream, [=] {
    std::memcpy(to, from, size);
    if (!is_upload) counts.downloaded_bytes += size;
    return true;
  });
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
