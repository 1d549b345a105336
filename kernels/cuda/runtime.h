// Owners of the CUDA runtime's resources. A failure throws: std::bad_alloc for want of memory, and
// otherwise std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace kvrelay::cuda {

void Check(cudaError_t error, const char* call);

#define KVRELAY_CUDA(call) ::kvrelay::cuda::Check(call, #call)

// Bytes on the device, or page-locked on the host.
template <bool kOnDevice>
class Memory {
 public:
  Memory() = default;
  explicit Memory(int64_t size_bytes) { Reserve(size_bytes); }

  // Growing loses the contents, and waits for the whole device.
  void Reserve(int64_t size_bytes) {
    if (size_bytes <= size_bytes_ && data_) return;
    const int64_t wanted = std::max({size_bytes, size_bytes_ + size_bytes_ / 2, int64_t{1}});
    data_.reset();
    void* data = nullptr;
    KVRELAY_CUDA(kOnDevice ? cudaMalloc(&data, wanted) : cudaMallocHost(&data, wanted));
    data_.reset(data);
    size_bytes_ = wanted;
  }

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  struct Free {
    void operator()(void* data) const { kOnDevice ? cudaFree(data) : cudaFreeHost(data); }
  };

  std::unique_ptr<void, Free> data_;
  int64_t size_bytes_ = 0;
};

using DeviceMemory = Memory<true>;
using PinnedMemory = Memory<false>;

// A queue of work on one device, which no other stream waits for unless it is told to.
class Stream {
 public:
  explicit Stream(int device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int device() const { return device_; }
  // Makes its device that of the calling thread, where memory and events are then made.
  void Bind() const;
  // Binds too.
  cudaStream_t get() const;

  // One side must be pinned. It is read or written when the stream gets there.
  void Copy(void* to, const void* from, int64_t size_bytes, cudaMemcpyKind kind) const;
  void Wait() const;

 private:
  const int device_;
  cudaStream_t stream_ = nullptr;
};

// A point in a stream. One that was never recorded has been reached.
class Event {
 public:
  Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void Record(const Stream& stream) const;
  // Holds up the later work of `stream`, or the calling thread.
  void HoldUp(const Stream& stream) const;
  void Wait() const;

 private:
  cudaEvent_t event_ = nullptr;
};

// A list that the host sends again and again. Work that was queued before a Send() sees the old
// one.
class DeviceList {
 public:
  template <typename T>
  const T* Send(std::span<const T> values, const Stream& stream) {
    return static_cast<const T*>(SendBytes(std::as_bytes(values), stream));
  }

 private:
  const void* SendBytes(std::span<const std::byte> bytes, const Stream& stream);

  PinnedMemory host_;
  DeviceMemory device_;
  Event sent_;
};

// A copy of ordinary host memory, which is complete on return.
DeviceMemory CopyToDevice(std::span<const std::byte> bytes, PinnedMemory& bounce,
                          const Stream& stream);

}  // namespace kvrelay::cuda
