#pragma once

#include <mutex>

#include "kernels/cuda/cuda_store.h"

namespace kvrelay::cuda {

// Recurrent states, [state][layer]. See Backend::CreateStateStore().
class CudaStateStore final : public CudaStore {
 public:
  CudaStateStore(const RecurrentShape& shape, int num_layers, int num_states,
                 const Stream& compute);

  void CopyPage(PageId from, PageId to) override;
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;

  int64_t StagedBytes(int num_slots, DType /*dtype*/, int num_shards) const override {
    return RoundUp(num_slots * layer_bytes_ / num_shards, kAccessBytes);
  }
  void ExchangeStaged(const KvSlots& slots, DType dtype, Shard shard, std::byte* staged,
                      bool gathers, SideStream& side) const override;

  // The address of one layer's part of a state, committed or not.
  std::byte* AddressOf(StateId state, int layer) const {
    return data() + state * state_bytes_ + layer * layer_bytes_;
  }
  int64_t state_bytes() const { return state_bytes_; }

 private:
  // Commits the state that `slots` names, and makes `stream` wait for earlier work on it.
  std::byte* Acquire(const KvSlots& slots, const Stream& stream) const;

  const int64_t layer_bytes_;
  const int64_t state_bytes_;
  const Memory bounce_;
  mutable std::mutex side_mutex_;  // Guards `side_` and `bounce_`.
  mutable SideStream side_;
};

}  // namespace kvrelay::cuda
