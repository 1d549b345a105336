#pragma once

#include <memory>

#include "common/model/model.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// The KV pool of a split model: `front` holds the first layers, on the host, and `back` the rest.
// A page has the same id in both stores, and each numbers its layers from 0.
class SplitKvStore final : public KvStore {
 public:
  // The stores may differ only in their number of layers.
  SplitKvStore(std::unique_ptr<KvStore> front, std::unique_ptr<KvStore> back);

  KvStore& front() { return *front_; }
  KvStore& back() { return *back_; }

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return front_->num_pages(); }
  void CopyPage(PageId from, PageId to) override;
  bool Commit(PageId page) override;
  void Prepare(PageId page) override;
  void Discard(std::span<const PageId> pages) override;
  int64_t committed_bytes() const override;
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;
  std::shared_ptr<char> LendStaging(int64_t size_bytes) const override;
  void Rewrite(const KvRewrite& rewrite) override;

 private:
  // Returns the store that holds these slots, and the slots with that store's layer number.
  std::pair<KvStore*, KvSlots> Route(KvSlots slots) const;

  const std::unique_ptr<KvStore> front_;
  const std::unique_ptr<KvStore> back_;
  KvGeometry geometry_;
};

// Creates the store for a model that was loaded onto `backend` with `split`, which may be no split.
std::unique_ptr<KvStore> CreateKvStore(Backend& backend, const LayerSplit& split,
                                       const KvGeometry& geometry, int num_pages);

}  // namespace kvrelay
