#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "kernels/dtype.h"
#include "kernels/views.h"

namespace kvrelay {

struct KvRewrite;

struct KvGeometry {
  int num_layers = 0;
  int num_heads = 0;  // Of keys and values, not of queries.
  int head_dim = 0;
  int page_size = 0;  // In tokens.
  DType dtype = DType::kF16;
  PoolLayout layout;

  // The size of one token's key or value in one head, in the type `as`, with its scale if it has
  // one.
  int64_t HeadBytes(DType as) const { return head_dim * SizeOf(as) + SizeOfScale(as); }
  // The size of one token's keys and values in one layer.
  int64_t SlotBytes(DType as) const { return int64_t{2} * num_heads * HeadBytes(as); }
  // The sizes of one token and of one page, over all layers.
  int64_t TokenBytes() const { return SlotBytes(dtype) * num_layers; }
  int64_t PageBytes() const { return TokenBytes() * page_size; }
};

// The memory behind a pool of KV pages, in a layout of its back end's choice. It does not know who
// owns a page. It reserves addresses for all pages, and commits memory only for those in use.
//
// Gather and Scatter may run on any thread, beside the engine's work, and touch only the slots
// that they name. Their host side is keys [count, num_heads, head_dim] followed by values of the
// same shape, held as `dtype`, at any alignment. For kInt8 there follow the keys' scales
// [count, num_heads] and then the values', as f32. That makes count * SlotBytes(dtype) bytes.
//
// Between equal types they keep every byte, and between float types they convert as Convert() does.
// To and from kInt8 they go through f32, a head at a time, as QuantizeKv() and DequantizeKv() do,
// so one NaN or infinity makes its whole head NaN.
class KvStore {
 public:
  virtual ~KvStore() = default;

  virtual const KvGeometry& geometry() const = 0;
  virtual int num_pages() const = 0;

  // Copies every layer of a page.
  virtual void CopyPage(PageId from, PageId to) = 0;

  // Commits memory for a page, or returns false if the device has none left. Any method that
  // touches an uncommitted page commits it too, and throws std::bad_alloc if it cannot. Commit(),
  // Prepare() and Discard() must be called from a single thread.
  virtual bool Commit(PageId /*page*/) { return true; }
  // Starts to commit a page in the background, because it may soon be needed.
  virtual void Prepare(PageId /*page*/) {}
  // Says that nobody needs the contents of these pages, so their memory may go back to the system.
  virtual void Discard(std::span<const PageId> /*pages*/) {}
  virtual int64_t committed_bytes() const { return 0; }

  virtual void Gather(const KvSlots& slots, DType dtype, void* host) const = 0;
  virtual void Scatter(const KvSlots& slots, DType dtype, const void* host) = 0;

  // Lends the host memory that Gather() fills fastest, until the last copy of the pointer is gone.
  // Returns null if any memory will do, or if none is left. Thread-safe.
  virtual std::shared_ptr<char> LendStaging(int64_t /*size_bytes*/) const { return nullptr; }

  // Moves slots and rotates keys, in every layer. The default uses Gather() and Scatter().
  virtual void Rewrite(const KvRewrite& rewrite);
};

}  // namespace kvrelay
