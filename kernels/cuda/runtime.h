// Owners of the CUDA runtime's resources. A failure throws: std::bad_alloc if memory runs out, and
// otherwise std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/dtype.h"

namespace kvrelay::cuda {

void Check(cudaError_t error, const char* call);

#define KVRELAY_CUDA(call) ::kvrelay::cuda::Check(call, #call)

// The size of the widest memory access that a kernel makes.
inline constexpr int kAccessBytes = 16;

constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }

// All that selects the code and the strides of an attention kernel.
struct AttentionShape {
  int num_heads = 0;  // Of queries.
  int num_kv_heads = 0;
  int head_dim = 0;
  int page_size = 0;
  DType dtype = DType::kF32;  // Of the KV.

  bool operator==(const AttentionShape&) const = default;
};

// What the kernels can use on some GPUs, if they were also compiled for those.
struct KernelFeatures {
  bool starts_early = false;    // Programmatic dependent launch, from sm_90 on.
  bool has_warpgroups = false;  // Hopper's asynchronous matrix products, in sm_90a.
  // The shapes at which FlashInfer has passed its start-up check, and so may be used. There is room
  // for a model and its draft model with two shapes each. Unused entries have no heads.
  std::array<AttentionShape, 4> flashinfer_shapes = {};
};

// A queue of work on one device, which no other stream waits for unless it is told to.
class Stream {
 public:
  explicit Stream(int device, KernelFeatures features = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Waits for its work.
  ~Stream();

  int device() const { return device_; }
  const KernelFeatures& features() const { return features_; }
  KernelFeatures& features() { return features_; }
  // Makes its device that of the calling thread.
  void Bind() const;
  // Also calls Bind().
  cudaStream_t get() const;
  // Whether its work is being captured into a graph instead of run.
  bool is_capturing() const;

  // A side on the host must be pinned. It is read or written when the stream gets there.
  void Copy(void* to, const void* from, int64_t size_bytes, cudaMemcpyKind kind) const;
  void Wait() const;

 private:
  const int device_;
  KernelFeatures features_;
  cudaStream_t stream_ = nullptr;
};

// Bytes on a stream's device, or page-locked on the host. Freeing them waits for the whole device.
class Memory {
 public:
  Memory() = default;
  static Memory OnDevice(int64_t size_bytes, const Stream& stream);
  static Memory Pinned(int64_t size_bytes, const Stream& stream);

  // The bytes that the process holds on a device, in Memory objects and in KV pools.
  static std::atomic<int64_t>& TotalOn(int device);

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  int64_t size_bytes() const { return data_ ? data_.get_deleter().size_bytes : 0; }

 private:
  struct Free {
    int device;
    bool is_pinned;
    int64_t size_bytes;

    void operator()(void* data) const;
  };

  Memory(void* data, Free free) : data_(data, free) {}

  std::unique_ptr<void, Free> data_{nullptr, Free{}};
};

// Device memory that grows on demand, losing its contents, until it is fixed. After that its
// address is safe to record in a graph.
class Scratch {
 public:
  explicit Scratch(const Stream& stream) : stream_(stream) {}

  template <typename T = std::byte>
  T* Get(int64_t count) {
    Grow(count * static_cast<int64_t>(sizeof(T)));
    return memory_.data<T>();
  }

  template <typename T = std::byte>
  void Fix(int64_t count) {
    is_fixed_ = false;
    Get<T>(count);
    is_fixed_ = true;
  }

  // Frees the memory, which no graph may have recorded.
  void Release() {
    memory_ = {};
    is_fixed_ = false;
  }

 private:
  void Grow(int64_t size_bytes);

  const Stream& stream_;
  Memory memory_;
  bool is_fixed_ = false;
};

// A point in a stream. One that was never recorded has been reached.
class Event {
 public:
  // On the calling thread's device.
  Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void Record(const Stream& stream) const;
  bool IsReached() const;
  // These make the later work of `stream`, or the calling thread, wait for the event.
  void MakeWait(const Stream& stream) const;
  void Wait() const;

 private:
  cudaEvent_t event_ = nullptr;
};

// Copies ordinary host memory to the device through a ring of pinned buffers. It waits only when it
// has come round to a buffer that the stream has yet to read.
class Uploader {
 public:
  Uploader(const Stream& stream, int64_t buffer_bytes);

  // `values` may change as soon as this returns. Returns `target`.
  template <typename T>
  T* Send(std::span<const T> values, T* target) {
    SendBytes(std::as_bytes(values), reinterpret_cast<std::byte*>(target));
    return target;
  }
  template <typename T>
  T* Send(std::span<const T> values, Scratch& target) {
    return Send(values, target.Get<T>(std::ssize(values)));
  }

 private:
  static constexpr int kNumBuffers = 4;

  void SendBytes(std::span<const std::byte> bytes, std::byte* target);

  const Stream& stream_;
  const int64_t buffer_bytes_;
  const Memory ring_;
  const std::array<Event, kNumBuffers> emptied_;
  int buffer_ = 0;
  int64_t used_bytes_ = 0;  // Of the current buffer.
};

}  // namespace kvrelay::cuda
