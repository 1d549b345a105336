#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/layer_shape.h"
#include "kernels/views.h"

namespace kvrelay {

struct KvRewrite;

struct KvGeometry {
  int num_layers = 0;
  // Of keys and values, not of queries. Both are 0 unless is_uniform().
  int num_heads = 0;
  int head_dim = 0;
  int page_size = 0;  // In tokens.
  DType dtype = DType::kF16;
  PoolLayout layout;
  std::vector<LayerShape> layers = {};  // Empty if is_uniform(). Set it with SetLayers().
  SlidingWindow window = {};            // A state dict does not record it.

  // Whether all layers have pages, with the same heads.
  bool is_uniform() const { return layers.empty(); }
  LayerShape ShapeOf(int layer) const {
    return is_uniform() ? LayerShape{num_heads, head_dim} : layers[layer];
  }
  // Sets `num_layers`, and either the heads or `layers`.
  void SetLayers(std::vector<LayerShape> shapes);
  bool HasSameLayers(const KvGeometry& other) const;

  // LayerShape's, for a uniform geometry only.
  int64_t HeadBytes(DType as) const { return ShapeOf(0).HeadBytes(as); }
  int64_t SlotBytes(DType as) const { return ShapeOf(0).SlotBytes(as); }

  // The sizes of one token and of one page, over all layers that have pages.
  int64_t TokenBytes(DType as) const;
  int64_t TokenBytes() const { return TokenBytes(dtype); }
  int64_t PageBytes() const { return TokenBytes() * page_size; }
  // The part of PageBytes() that belongs to the layers of `window`.
  int64_t WindowPageBytes() const;
  // The size of one sequence's recurrent state, over all layers. A model that has one is a hybrid.
  int64_t StateBytes() const;
  // A state counts as this many pages of the pool, whose memory pages and states share.
  int PagesPerState() const;
};

// The memory behind a pool of KV pages, in a layout of its back end's choice. It does not know who
// owns a page. It reserves addresses for all pages, and commits memory only for those in use.
//
// Gather and Scatter may run on any thread, beside the engine's work, and touch only the slots
// that they name. Their host side is keys [count, num_heads, head_dim] followed by values of the
// same shape, held as `dtype`, at any alignment. If it has scales, there follow the keys' scales
// [count, num_heads] and then the values', as f32. That makes count * SlotBytes(dtype) bytes.
//
// Between equal types they keep every byte, and between types without scales they convert as
// Convert() does. Otherwise they go through f32, a head at a time, as QuantizeKv() and
// DequantizeKv() do, so one NaN or infinity makes its whole head NaN.
//
// In a recurrent layer, KvSlots::pages lists states, `first` is an index into that list, and
// `count` is 1. The host side is that layer's part of the state, as RecurrentShape describes it,
// and `dtype` is ignored.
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

  // Commit() and Discard() for a hybrid's recurrent states, of which it has
  // num_pages() / PagesPerState().
  virtual bool CommitState(StateId /*state*/) { return true; }
  virtual void DiscardStates(std::span<const StateId> /*states*/) {}

  // The layers with a sliding window have pages of their own, called window pages, which can be
  // freed before the others. This returns their store, or null if there are none. Methods that name
  // a layer work on the whole pool. Those that work on whole pages leave the window pages out, and
  // must be called on that store for them.
  virtual KvStore* window_store() { return nullptr; }

  // A back end's own stores have layers of one shape, and a store of other layers consists of
  // several of those. This returns the one that has `layer`, and that layer's number there. A
  // store that joins the pools of several ranks returns itself.
  virtual std::pair<KvStore*, int> PartOf(int layer) { return {this, layer}; }

  virtual void Gather(const KvSlots& slots, DType dtype, void* host) const = 0;
  virtual void Scatter(const KvSlots& slots, DType dtype, const void* host) = 0;

  // Lends the host memory that Gather() fills fastest, until the last copy of the pointer is gone.
  // Returns null if any memory will do, or if none is left. Thread-safe.
  virtual std::shared_ptr<char> LendStaging(int64_t /*size_bytes*/) const { return nullptr; }

  // Moves slots and rotates keys, in every layer. The default uses Gather() and Scatter().
  virtual void Rewrite(const KvRewrite& rewrite);
};

}  // namespace kvrelay
