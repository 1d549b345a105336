#pragma once

#include "kernels/communicator.h"
#include "kernels/cuda/cuda_kv_store.h"

namespace kvrelay::cuda {

// A SlotBlock for each chunk, one after another.
class CudaStagingBuffer final : public StagingBuffer {
 public:
  explicit CudaStagingBuffer(int device);

  void Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype) override;
  void PlanProbe() override;
  void Gather() override;
  uint64_t Checksum() override;
  void Scatter() override { Exchange(/*gathers=*/false); }

  std::byte* data() const { return memory_.data(); }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  void Exchange(bool gathers);

  SideStream side_;
  const Memory memory_;
  const Memory device_sums_;
  const Memory sums_;

  const CudaKvStore* store_ = nullptr;  // null for a probe
  std::span<const KvSlots> chunks_;
  DType dtype_{};
  int64_t size_bytes_ = 0;
};

}  // namespace kvrelay::cuda
