#pragma once

#include <cstdint>
#include <memory>

#include "kernels/dtype.h"
#include "kernels/views.h"

namespace kvrelay {

struct KvRewrite;

struct KvGeometry {
  int num_layers = 0;
  int num_heads = 0;  // KV heads
  int head_dim = 0;
  int page_size = 0;  // tokens
  DType dtype = DType::kF16;
  PoolLayout layout;

  // The key or the value of one head of one token, held as `as`, with its scale if it has one.
  int64_t HeadBytes(DType as) const { return head_dim * SizeOf(as) + SizeOfScale(as); }
  // Keys and values of one token in one layer.
  int64_t SlotBytes(DType as) const { return int64_t{2} * num_heads * HeadBytes(as); }
  // A token and a page span every layer.
  int64_t TokenBytes() const { return SlotBytes(dtype) * num_layers; }
  int64_t PageBytes() const { return TokenBytes() * page_size; }
};

// The memory behind a pool of KV pages, laid out as its back end likes. It does not know who owns
// a page. It reserves addresses for all of them, and takes memory only for those in use.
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

  // Gives a page its memory, or returns false if the device has none. Whatever touches a page that
  // lacks memory does so too, and throws std::bad_alloc if it cannot. These three are for one
  // thread.
  virtual bool Commit(PageId /*page*/) { return true; }
  // Starts on that in the background, for a page that may soon be needed.
  virtual void Prepare(PageId /*page*/) {}
  // Says that nobody needs the contents of these pages, so their memory may go back to the system.
  virtual void Discard(std::span<const PageId> /*pages*/) {}
  virtual int64_t committed_bytes() const { return 0; }

  virtual void Gather(const KvSlots& slots, DType dtype, void* host) const = 0;
  virtual void Scatter(const KvSlots& slots, DType dtype, const void* host) = 0;

  // Host memory that Gather() fills fastest, until the last copy of the result has gone. Null if
  // any memory will do, or none is left. Any thread.
  virtual std::shared_ptr<char> LendStaging(int64_t /*size_bytes*/) const { return nullptr; }

  // Moves slots and turns keys, in every layer. By default, through Gather() and Scatter().
  virtual void Rewrite(const KvRewrite& rewrite);
};

}  // namespace kvrelay
