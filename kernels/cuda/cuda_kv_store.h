#pragma once

#include <mutex>
#include <vector>

#include "kernels/cuda/launches.h"
#include "kernels/kv_store.h"

namespace kvrelay::cuda {

// The pool is [layer][page][keys, values][slot][head][head_dim], with int8's scales apart in the
// same order. Gather and Scatter run on a stream of their own, one at a time, through pinned
// memory.
class CudaKvStore final : public KvStore {
 public:
  CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute);

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }
  void CopyPage(PageId from, PageId to) override;
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;

  KvLayer Layer(int layer) const;
  // Makes later gathers of this layer wait for all that the compute stream has been given.
  void MarkWritten(int layer) { written_[layer].Record(compute_); }

 private:
  // Scatters from `host` if Byte is const, and gathers to it if not.
  template <class Byte>
  void Exchange(const KvSlots& slots, DType dtype, Byte* host) const;

  const KvGeometry geometry_;
  const int num_pages_;
  const int64_t layer_heads_;
  const Stream& compute_;
  const Stream transfer_;
  const DeviceMemory elements_;
  const DeviceMemory scales_;
  const std::vector<Event> written_;  // [num_layers]
  const Event copied_;
  const Event computed_;

  mutable std::mutex mutex_;  // guards `transfer_`, `computed_` and what follows
  const int piece_slots_;
  const PinnedMemory host_block_;
  const DeviceMemory device_block_;
  mutable DeviceList pages_;
};

}  // namespace kvrelay::cuda
