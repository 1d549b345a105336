#pragma once

#include <stdexcept>
#include <vector>

#include "kernels/communicator.h"
#include "kernels/cuda/cuda_store.h"

namespace kvrelay::cuda {

// In each section the chunks lie one after another, each as the store that has its layer stages it.
class CudaStagingBuffer final : public StagingBuffer {
 public:
  explicit CudaStagingBuffer(int device);

  void Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype,
            int num_sections) override;
  void PlanProbe(int num_sections, int64_t section_bytes) override;
  void Gather() override;
  uint64_t Checksum(int section) override;
  void Scatter() override { Exchange(/*gathers=*/false); }

  std::span<std::byte> Section(int index) const {
    if (index >= num_sections_) throw std::logic_error("the staging buffer has no such section");
    return {memory_.data() + index * section_bytes_, static_cast<size_t>(section_bytes_)};
  }

 private:
  struct Chunk {
    const CudaStore* store;
    KvSlots slots;   // With the layer's number in `store`.
    int64_t offset;  // In each section.
  };

  void Exchange(bool gathers);

  SideStream side_;
  const Memory memory_;
  const Memory device_sums_;
  const Memory sums_;

  bool is_probe_ = false;
  std::vector<Chunk> chunks_;
  DType dtype_{};
  int num_sections_ = 1;
  int64_t section_bytes_ = 0;
};

}  // namespace kvrelay::cuda
