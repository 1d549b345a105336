#include "kernels/cuda/runtime.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <stdexcept>
#include <string>

namespace kvrelay::cuda {

void Check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (error == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(error));
}

Stream::Stream(int device, KernelFeatures features) : device_(device), features_(features) {
  Bind();
  KVRELAY_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
}

Stream::~Stream() {
  cudaSetDevice(device_);
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
}

void Stream::Bind() const { KVRELAY_CUDA(cudaSetDevice(device_)); }

cudaStream_t Stream::get() const {
  Bind();
  return stream_;
}

bool Stream::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  KVRELAY_CUDA(cudaStreamIsCapturing(get(), &status));
  return status != cudaStreamCaptureStatusNone;
}

void Stream::Copy(void* to, const void* from, int64_t size_bytes, cudaMemcpyKind kind) const {
  if (size_bytes > 0) KVRELAY_CUDA(cudaMemcpyAsync(to, from, size_bytes, kind, get()));
}

void Stream::Wait() const { KVRELAY_CUDA(cudaStreamSynchronize(get())); }

Memory Memory::OnDevice(int64_t size_bytes, const Stream& stream) {
  void* data = nullptr;
  stream.Bind();
  KVRELAY_CUDA(cudaMalloc(&data, std::max<int64_t>(size_bytes, 1)));
  TotalOn(stream.device()) += size_bytes;
  return {data, {stream.device(), /*is_pinned=*/false, size_bytes}};
}

Memory Memory::Pinned(int64_t size_bytes, const Stream& stream) {
  void* data = nullptr;
  stream.Bind();
  KVRELAY_CUDA(cudaMallocHost(&data, std::max<int64_t>(size_bytes, 1)));
  return {data, {stream.device(), /*is_pinned=*/true, size_bytes}};
}

std::atomic<int64_t>& Memory::TotalOn(int device) {
  constexpr int kMaxDevices = 256;
  static std::array<std::atomic<int64_t>, kMaxDevices> totals;
  return totals.at(device);
}

void Memory::Free::operator()(void* data) const {
  cudaSetDevice(device);  // or this thread would open a context on device 0
  is_pinned ? cudaFreeHost(data) : cudaFree(data);
  if (!is_pinned) TotalOn(device) -= size_bytes;
}

void Scratch::Grow(int64_t size_bytes) {
  const int64_t held = memory_.size_bytes();
  if (size_bytes <= held) return;
  if (is_fixed_) throw std::logic_error("a pass is larger than those that were reserved for");
  memory_ = {};
  memory_ = Memory::OnDevice(std::max(size_bytes, held + held / 2), stream_);
}

Event::Event() {
  KVRELAY_CUDA(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming | cudaEventBlockingSync));
}

Event::~Event() { cudaEventDestroy(event_); }

void Event::Record(const Stream& stream) const {
  KVRELAY_CUDA(cudaEventRecord(event_, stream.get()));
}

bool Event::IsReached() const {
  const cudaError_t state = cudaEventQuery(event_);
  if (state != cudaErrorNotReady) Check(state, "cudaEventQuery");
  return state == cudaSuccess;
}

void Event::MakeWait(const Stream& stream) const {
  KVRELAY_CUDA(cudaStreamWaitEvent(stream.get(), event_, 0));
}

void Event::Wait() const { KVRELAY_CUDA(cudaEventSynchronize(event_)); }

Uploader::Uploader(const Stream& stream, int64_t buffer_bytes)
    : stream_(stream),
      buffer_bytes_(buffer_bytes),
      ring_(Memory::Pinned(kNumBuffers * buffer_bytes, stream)) {}

void Uploader::SendBytes(std::span<const std::byte> bytes, std::byte* target) {
  while (!bytes.empty()) {
    if (used_bytes_ >= buffer_bytes_) {
      emptied_[buffer_].Record(stream_);
      buffer_ = (buffer_ + 1) % kNumBuffers;
      emptied_[buffer_].Wait();
      used_bytes_ = 0;
    }
    const int64_t size = std::min<int64_t>(std::ssize(bytes), buffer_bytes_ - used_bytes_);
    std::byte* const staged = ring_.data() + buffer_ * buffer_bytes_ + used_bytes_;
    std::ranges::copy(bytes.first(size), staged);
    stream_.Copy(target, staged, size, cudaMemcpyHostToDevice);
    used_bytes_ += RoundUp(size, kAccessBytes);
    bytes = bytes.subspan(size);
    target += size;
  }
}

}  // namespace kvrelay::cuda
