#pragma once

#include <mutex>

#include "kernels/cuda/cuda_store.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/pinned_pool.h"

namespace kvrelay::cuda {

// The pool is [layer][page][keys, values][slot][head][head_dim], with any scales apart in the
// same order. Among extents whose layers grow together, the page comes before the layer.
class CudaKvStore final : public CudaStore {
 public:
  // `uploader` must belong to the stream `compute`.
  CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute, Uploader& uploader);

  void CopyPage(PageId from, PageId to) override;
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;
  std::shared_ptr<char> LendStaging(int64_t size_bytes) const override {
    return staging_.Lend(size_bytes);
  }
  void Rewrite(const KvRewrite& rewrite) override;

  // Staged slots are a SlotBlock.
  int64_t StagedBytes(int num_slots, DType dtype, int num_shards) const override;
  void ExchangeStaged(const KvSlots& slots, DType dtype, Shard shard, std::byte* staged,
                      bool gathers, SideStream& side) const override;

  KvLayer Layer(int layer) const;

 private:
  // Queues a gather to `block`, or a scatter from it, of the heads from `first_head` on.
  void Exchange(const KvSlots& slots, int first_head, const SlotBlock& block, bool gathers,
                SideStream& side) const;

  const SheetArray elements_;  // a sheet is one layer of a page
  const SheetArray scales_;
  Uploader& uploader_;
  const Memory edit_scratch_;
  const PinnedPool staging_;

  const Memory block_;
  const Memory bounce_;
  mutable std::mutex side_mutex_;  // Guards `side_`, `block_` and `bounce_`.
  mutable SideStream side_;
};

}  // namespace kvrelay::cuda
