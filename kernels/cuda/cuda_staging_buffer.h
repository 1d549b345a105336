#pragma once

#include <vector>

#include "kernels/communicator.h"
#include "kernels/cuda/cuda_store.h"

namespace kvrelay::cuda {

// The chunks lie one after another, each as the store that has its layer stages it.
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
  struct Chunk {
    const CudaStore* store;
    KvSlots slots;  // With the layer's number in `store`.
    std::byte* staged;
  };

  void Exchange(bool gathers);

  SideStream side_;
  const Memory memory_;
  const Memory device_sums_;
  const Memory sums_;

  bool is_probe_ = false;
  std::vector<Chunk> chunks_;
  DType dtype_{};
  int64_t size_bytes_ = 0;
};

}  // namespace kvrelay::cuda
