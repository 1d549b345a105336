// The part of the CUDA runtime that kvrelay uses, against NVIDIA's own header.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "tests/cuda/emulation/device.h"

namespace kvrelay::emulation {
namespace {

constexpr size_t kAddressBytes = size_t{256} << 30;
constexpr size_t kMemoryBytes = size_t{12} << 30;
constexpr size_t kAlignment = 256;  // also the least gap after an allocation
constexpr size_t kMaxPoisonedBytes = 4 << 20;
constexpr size_t kHugePageBytes = 2 << 20;
constexpr int kPoison = 0xFF;  // NaN in every float type

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t num_queued = 0;
  uint64_t num_done = 0;
};

// The work that a queue had been given at some moment.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

using Allocations = std::map<const char*, size_t>;

bool Holds(const Allocations& allocations, const void* data, size_t size_bytes) {
  const auto* first = static_cast<const char*>(data);
  auto found = allocations.upper_bound(first);
  return found != allocations.begin() &&
         (--found, first + size_bytes <= found->first + found->second);
}

// One lock covers it all, and is held while work runs.
class Device {
 public:
  std::recursive_mutex mutex;
  std::set<std::shared_ptr<Queue>> queues;
  Allocations pinned;

  // Addresses are never used again, so a stale pointer stays wrong.
  void* Allocate(size_t size_bytes) {
    const size_t span = (size_bytes + 2 * kAlignment - 1) / kAlignment * kAlignment;
    if (size_bytes > FreeBytes() || span > kAddressBytes - used_bytes_) return nullptr;
    char* const data = arena_ + used_bytes_;
    used_bytes_ += span;
    const Access access(*this);
    std::memset(data, kPoison, std::min(size_bytes, kMaxPoisonedBytes));
    std::memset(data + size_bytes, kPoison, kAlignment);
    allocations_[data] = size_bytes;
    return data;
  }

  void Free(void* pointer) {
    RunAll();
    const auto node = allocations_.extract(static_cast<char*>(pointer));
    if (!node) Fail("cudaFree of what is no allocation on the device");
    char* const data = static_cast<char*>(pointer);
    const size_t size = node.mapped();
    const Access access(*this);
    if (std::count(data + size, data + size + kAlignment, static_cast<char>(kPoison)) !=
        kAlignment) {
      Fail("a kernel wrote past the end of an allocation");
    }
    std::memset(data, kPoison, std::min(size, kMaxPoisonedBytes));
  }

  size_t FreeBytes() const {
    size_t free = kMemoryBytes;
    for (const auto& [data, size] : allocations_) free -= size;
    return free;
  }

  bool IsDeviceMemory(const void* data, size_t size) const {
    return Holds(allocations_, data, size);
  }

  void RunTo(const Mark& mark) {
    if (!mark.queue || mark.queue->num_done >= mark.count) return;
    const Access access(*this);
    for (Queue& queue = *mark.queue; queue.num_done < mark.count; ++queue.num_done) {
      const std::function<void()> work = std::move(queue.work.front());
      queue.work.pop_front();
      work();
    }
  }

  void RunAll() {
    for (const auto& queue : queues) RunTo({queue, queue->num_queued});
  }

 private:
  // Device memory can be touched only while one of these lives.
  struct Access {
    explicit Access(Device& owner) : device(owner) {
      if (device.depth_++ == 0) device.Protect(PROT_READ | PROT_WRITE);
    }
    ~Access() {
      if (--device.depth_ == 0) device.Protect(PROT_NONE);
    }
    Device& device;
  };

  void Protect(int protection) const {
    if (mprotect(arena_, (used_bytes_ / kHugePageBytes + 1) * kHugePageBytes, protection) != 0)
      Fail("cannot protect device memory");
  }

  // In huge pages, since protecting it takes time for each page.
  static char* MapArena() {
    auto* const mapping =
        static_cast<char*>(mmap(nullptr, kAddressBytes + 2 * kHugePageBytes, PROT_NONE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (mapping == MAP_FAILED) Fail("cannot map device memory");
    madvise(mapping, kAddressBytes, MADV_HUGEPAGE);
    return mapping + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
  }

  char* const arena_ = MapArena();
  size_t used_bytes_ = 0;
  Allocations allocations_;
  int depth_ = 0;
};

// The device, locked for as long as this lives.
struct Locked {
  static Device& Instance() {
    static auto* const device = new Device;
    return *device;
  }
  Device* operator->() const { return &Instance(); }

  const std::lock_guard<std::recursive_mutex> lock{Instance().mutex};
};

}  // namespace
}  // namespace kvrelay::emulation

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<kvrelay::emulation::Queue> queue;
};

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  kvrelay::emulation::Mark mark;
};

namespace kvrelay::emulation {

void Fail(const std::string& what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what.c_str());
  std::abort();
}

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (stream == nullptr) Fail("work was given to the default stream");
  const Locked device;
  stream->queue->work.push_back(std::move(work));
  ++stream->queue->num_queued;
}

void RequireDeviceMemory(const void* data, size_t size_bytes, const char* what) {
  if (!Locked()->IsDeviceMemory(data, size_bytes))
    Fail(std::string(what) + " is not within device memory");
}

}  // namespace kvrelay::emulation

using kvrelay::emulation::Enqueue;
using kvrelay::emulation::Fail;
using kvrelay::emulation::Locked;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the emulation"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> values = {{cudaDevAttrComputeCapabilityMajor, 8},
                                                {cudaDevAttrComputeCapabilityMinor, 0},
                                                {cudaDevAttrMultiProcessorCount, 4}};
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = Locked()->FreeBytes();
  *total = kvrelay::emulation::kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t size) {
  *data = Locked()->Allocate(size);
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* data) {
  Locked()->Free(data);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t size) {
  *data = std::memset(new char[size], kvrelay::emulation::kPoison, size);
  Locked()->pinned[static_cast<char*>(*data)] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  const Locked device;
  device->RunAll();
  if (device->pinned.erase(static_cast<char*>(data)) == 0)
    Fail("cudaFreeHost of what is not pinned");
  delete[] static_cast<char*>(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost)
    Fail("a copy of a kind that is not emulated");
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  kvrelay::emulation::RequireDeviceMemory(is_upload ? to : from, size,
                                          "the device's side of a copy");
  if (!kvrelay::emulation::Holds(Locked()->pinned, is_upload ? from : to, size)) {
    Fail("the host's side of a copy is not within pinned memory");
  }
  Enqueue(stream, [=] { std::memcpy(to, from, size); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) Fail("a stream would wait for the default stream");
  *stream = new CUstream_st{std::make_shared<kvrelay::emulation::Queue>()};
  Locked()->queues.insert((*stream)->queue);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Locked device;
  device->RunTo({stream->queue, stream->queue->num_queued});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  Locked()->queues.erase(stream->queue);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Locked device;
  event->mark = {stream->queue, stream->queue->num_queued};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Locked device;
  device->RunTo(kvrelay::emulation::Mark(event->mark));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Locked device;
  Enqueue(stream, [mark = event->mark] { Locked()->RunTo(mark); });
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
