#include "kernels/cuda/cuda_staging_buffer.h"

#include <numeric>
#include <random>
#include <stdexcept>

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

CudaStagingBuffer::CudaStagingBuffer(int device)
    : side_(device, SideStream::kMaxPages * sizeof(PageId)),
      memory_(Memory::OnDevice(kCapacityBytes, side_.stream)),
      device_sums_(Memory::OnDevice(kNumSums * sizeof(uint64_t), side_.stream)),
      sums_(Memory::Pinned(device_sums_.size_bytes(), side_.stream)) {}

void CudaStagingBuffer::Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype,
                             int num_sections) {
  is_probe_ = false;
  chunks_.clear();
  dtype_ = dtype;
  num_sections_ = num_sections;
  section_bytes_ = 0;
  for (const KvSlots& chunk : chunks) {
    const auto [part, layer] = store.PartOf(chunk.layer);
    const auto* const on_device = dynamic_cast<const CudaStore*>(part);
    if (on_device == nullptr) throw std::logic_error("a chunk's layer is not on the GPU");
    chunks_.push_back({on_device, {chunk.pages, layer, chunk.first, chunk.count}, section_bytes_});
    section_bytes_ += on_device->StagedBytes(chunk.count, dtype, num_sections);
  }
  if (num_sections * section_bytes_ > kCapacityBytes)
    throw std::logic_error("the chunks do not fit a staging buffer");
}

void CudaStagingBuffer::PlanProbe(int num_sections, int64_t section_bytes) {
  is_probe_ = true;
  chunks_.clear();
  num_sections_ = num_sections;
  section_bytes_ = section_bytes - section_bytes % kAccessBytes;
}

void CudaStagingBuffer::Gather() {
  if (is_probe_) {
    LaunchFillWithNoise(memory_.data(), num_sections_ * section_bytes_, std::random_device()(),
                        side_.stream);
  }
  Exchange(/*gathers=*/true);
}

void CudaStagingBuffer::Exchange(bool gathers) {
  for (int section = 0; section < num_sections_; ++section) {
    for (const Chunk& chunk : chunks_) {
      chunk.store->ExchangeStaged(chunk.slots, dtype_, {section, num_sections_},
                                  Section(section).data() + chunk.offset, gathers, side_);
    }
  }
  side_.stream.Wait();
}

uint64_t CudaStagingBuffer::Checksum(int section) {
  const int count = LaunchChecksum(Section(section).data(), section_bytes_, /*mixes=*/true,
                                   device_sums_.data<uint64_t>(), side_.stream);
  side_.stream.Copy(sums_.data(), device_sums_.data(), count * sizeof(uint64_t),
                    cudaMemcpyDeviceToHost);
  side_.stream.Wait();
  return std::accumulate(sums_.data<uint64_t>(), sums_.data<uint64_t>() + count, uint64_t{0});
}

}  // namespace kvrelay::cuda
