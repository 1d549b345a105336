#include "kernels/cuda/cuda_staging_buffer.h"

#include <numeric>
#include <random>
#include <stdexcept>

namespace kvrelay::cuda {

CudaStagingBuffer::CudaStagingBuffer(int device)
    : side_(device, SideStream::kMaxPages * sizeof(PageId)),
      memory_(Memory::OnDevice(kCapacityBytes, side_.stream)),
      device_sums_(Memory::OnDevice(kNumSums * sizeof(uint64_t), side_.stream)),
      sums_(Memory::Pinned(device_sums_.size_bytes(), side_.stream)) {}

void CudaStagingBuffer::Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype) {
  store_ = &static_cast<const CudaKvStore&>(store);
  chunks_ = chunks;
  dtype_ = dtype;
  size_bytes_ = 0;
  for (const KvSlots& chunk : chunks)
    size_bytes_ += SlotBlock::Room(store.geometry(), dtype, chunk.count);
  if (size_bytes_ > kCapacityBytes)
    throw std::logic_error("the chunks do not fit a staging buffer");
}

void CudaStagingBuffer::PlanProbe() {
  store_ = nullptr;
  chunks_ = {};
  size_bytes_ = kCapacityBytes;
}

void CudaStagingBuffer::Gather() {
  if (store_ == nullptr)
    LaunchFillWithNoise(data(), size_bytes_, std::random_device()(), side_.stream);
  Exchange(/*gathers=*/true);
}

void CudaStagingBuffer::Exchange(bool gathers) {
  std::byte* next = data();
  for (const KvSlots& chunk : chunks_) {
    store_->Exchange(chunk, SlotBlock::At(next, store_->geometry(), dtype_, chunk.count), gathers,
                     side_);
    next += SlotBlock::Room(store_->geometry(), dtype_, chunk.count);
  }
  side_.stream.Wait();
}

uint64_t CudaStagingBuffer::Checksum() {
  const int count = LaunchChecksum(data(), size_bytes_, /*mixes=*/true,
                                   device_sums_.data<uint64_t>(), side_.stream);
  side_.stream.Copy(sums_.data(), device_sums_.data(), count * sizeof(uint64_t),
                    cudaMemcpyDeviceToHost);
  side_.stream.Wait();
  return std::accumulate(sums_.data<uint64_t>(), sums_.data<uint64_t>() + count, uint64_t{0});
}

}  // namespace kvrelay::cuda
