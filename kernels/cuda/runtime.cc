#include "kernels/cuda/runtime.h"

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

Stream::Stream(int device) : device_(device) {
  KVRELAY_CUDA(cudaSetDevice(device));
  KVRELAY_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
}

Stream::~Stream() { cudaStreamDestroy(stream_); }

void Stream::Bind() const { KVRELAY_CUDA(cudaSetDevice(device_)); }

cudaStream_t Stream::get() const {
  Bind();
  return stream_;
}

void Stream::Copy(void* to, const void* from, int64_t size_bytes, cudaMemcpyKind kind) const {
  if (size_bytes > 0) KVRELAY_CUDA(cudaMemcpyAsync(to, from, size_bytes, kind, get()));
}

void Stream::Wait() const { KVRELAY_CUDA(cudaStreamSynchronize(get())); }

Event::Event() { KVRELAY_CUDA(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
Event::~Event() { cudaEventDestroy(event_); }

void Event::Record(const Stream& stream) const {
  KVRELAY_CUDA(cudaEventRecord(event_, stream.get()));
}
void Event::HoldUp(const Stream& stream) const {
  KVRELAY_CUDA(cudaStreamWaitEvent(stream.get(), event_, 0));
}
void Event::Wait() const { KVRELAY_CUDA(cudaEventSynchronize(event_)); }

const void* DeviceList::SendBytes(std::span<const std::byte> bytes, const Stream& stream) {
  stream.Bind();
  sent_.Wait();
  host_.Reserve(std::ssize(bytes));
  device_.Reserve(std::ssize(bytes));
  std::ranges::copy(bytes, host_.data());
  stream.Copy(device_.data(), host_.data(), std::ssize(bytes), cudaMemcpyHostToDevice);
  sent_.Record(stream);
  return device_.data();
}

DeviceMemory CopyToDevice(std::span<const std::byte> bytes, PinnedMemory& bounce,
                          const Stream& stream) {
  constexpr int64_t kPieceBytes = 16 << 20;
  stream.Bind();
  DeviceMemory memory(std::ssize(bytes));
  bounce.Reserve(std::min(kPieceBytes, std::ssize(bytes)));
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    const int64_t size = std::min(kPieceBytes, std::ssize(bytes) - done);
    std::ranges::copy(bytes.subspan(done, size), bounce.data());
    stream.Copy(memory.data() + done, bounce.data(), size, cudaMemcpyHostToDevice);
    stream.Wait();
  }
  return memory;
}

}  // namespace kvrelay::cuda
