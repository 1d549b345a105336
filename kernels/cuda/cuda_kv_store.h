#pragma once

#include <mutex>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/pinned_pool.h"
#include "kernels/kv_store.h"
#include "kernels/page_memory.h"

namespace kvrelay::cuda {

// A stream on which slots move into and out of a pool, beside the engine's.
struct SideStream {
  static constexpr int kMaxPages = 4096;

  SideStream(int device, int64_t upload_bytes) : stream(device), uploader(stream, upload_bytes) {}

  const Stream stream;
  Uploader uploader;
  const Memory pages = Memory::OnDevice(kMaxPages * sizeof(PageId), stream);
};

// The pool is [layer][page][keys, values][slot][head][head_dim], with int8's scales apart in the
// same order. Among extents whose layers grow together, the page comes before the layer.
//
// Scatters, page copies and edits return before they are done, so each leaves an event, and
// whatever touches the pool next waits for those. A pass leaves none: Attention::AwaitStored()
// comes before its slots are gathered, and Backend::Finish() before its pages change hands.
class CudaKvStore final : public KvStore {
 public:
  // `uploader` must belong to the stream `compute`.
  CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute, Uploader& uploader);

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }
  void CopyPage(PageId from, PageId to) override;
  bool Commit(PageId page) override { return memory_.Commit(page); }
  void Prepare(PageId page) override { memory_.Prepare(page); }
  void Discard(std::span<const PageId> pages) override;
  int64_t committed_bytes() const override { return memory_.committed_bytes(); }
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;
  std::shared_ptr<char> LendStaging(int64_t size_bytes) const override {
    return staging_.Lend(size_bytes);
  }
  void Rewrite(const KvRewrite& rewrite) override;

  KvLayer Layer(int layer) const;
  // See PageMemory::Require().
  void Require(std::span<const PageId> pages) const { memory_.Require(pages); }
  // Makes the later work of `stream` wait for earlier scatters, copies and edits. Thread-safe.
  void MakeWait(const Stream& stream) const;
  // Queues a gather to `block`, or a scatter from it.
  void Exchange(const KvSlots& slots, const SlotBlock& block, bool gathers, SideStream& side) const;

 private:
  const KvGeometry geometry_;
  const int num_pages_;
  const SheetArray elements_;  // a sheet is one layer of a page
  const SheetArray scales_;
  const Stream& compute_;
  Uploader& uploader_;
  mutable PageMemory memory_;  // Declared before any Memory, whose destructor waits for the device.
  const Memory edit_scratch_;
  const PinnedPool staging_;

  const Event edited_;
  const Event scattered_;

  const Memory block_;
  const Memory bounce_;
  mutable std::mutex side_mutex_;  // Guards `side_`, `block_` and `bounce_`.
  mutable SideStream side_;
};

}  // namespace kvrelay::cuda
