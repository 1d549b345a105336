#pragma once

#include <mutex>
#include <vector>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/pinned_pool.h"
#include "kernels/kv_store.h"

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
// same order.
//
// Three fences order the streams. A gather waits for the pass in flight, if that writes its pages,
// and then only for its layer. Side streams wait for page copies and edits. Everything waits for
// Scatter(), which returns early. Nothing else needs one, since a pass has finished before its
// pages change hands.
class CudaKvStore final : public KvStore {
 public:
  // `uploader` is of `compute`.
  CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute, Uploader& uploader);

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }
  void CopyPage(PageId from, PageId to) override;
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;
  std::shared_ptr<char> LendStaging(int64_t size_bytes) const override {
    return staging_.Lend(size_bytes);
  }
  void Rewrite(const KvRewrite& rewrite) override;

  // For attention.
  KvLayer Layer(int layer) const;
  void BeginPass(std::span<const PageId> written_pages);
  void MarkWritten(int layer);

  // Any thread. Sleeps until these slots are written.
  void AwaitWritten(const KvSlots& slots) const;
  // Queues a gather to `block`, or a scatter from it.
  void Exchange(const KvSlots& slots, const SlotBlock& block, bool gathers, SideStream& side) const;

 private:
  std::span<const PageId> PagesOf(const KvSlots& slots) const;

  const KvGeometry geometry_;
  const int num_pages_;
  const int64_t layer_heads_;
  const Stream& compute_;
  Uploader& uploader_;
  const Memory elements_;
  const Memory scales_;
  const Memory edit_scratch_;
  const PinnedPool staging_;

  const std::vector<Event> written_;  // [num_layers]
  const Event edited_;
  const Event scattered_;
  mutable std::mutex pass_mutex_;
  std::vector<PageId> pass_pages_;  // sorted

  const Memory block_;
  const Memory bounce_;
  mutable std::mutex side_mutex_;  // guards those two as well
  mutable SideStream side_;
};

}  // namespace kvrelay::cuda
