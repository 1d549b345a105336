#pragma once

#include "kernels/kv_store.h"
#include "kernels/page_memory.h"

namespace kvrelay {

// Recurrent states in host memory, [state][layer]. See Backend::CreateStateStore().
class HostStateStore final : public KvStore {
 public:
  HostStateStore(const RecurrentShape& shape, int num_layers, int num_states);

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_states_; }
  void CopyPage(PageId from, PageId to) override;
  bool Commit(PageId page) override { return memory_.Commit(page); }
  void Discard(std::span<const PageId> pages) override { memory_.Discard(pages); }
  int64_t committed_bytes() const override { return memory_.committed_bytes(); }
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;

  // One layer's part of a state. It is committed first if need be, as PageMemory::Require() does.
  float* State(StateId state, int layer) const;

 private:
  const KvGeometry geometry_;
  const int num_states_;
  const SheetArray sheets_;
  mutable PageMemory memory_;
};

// The geometry of a store from Backend::CreateStateStore().
KvGeometry StateStoreGeometry(const RecurrentShape& shape, int num_layers);

}  // namespace kvrelay
