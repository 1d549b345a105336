#pragma once

#include "kernels/attention_spec.h"
#include "kernels/kv_store.h"
#include "kernels/views.h"

namespace kvrelay {

// Causal attention over a KvStore. It is planned once for a batch, and then run for each layer.
// Tensors are f32, or of any float type if the back end takes_16_bit_activations(). Not
// thread-safe.
class Attention {
 public:
  virtual ~Attention() = default;

  // Allocates the scratch memory for passes within `limits`. No later pass may be larger.
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // `batch` and `store` must stay valid until the last call under this plan. The plan sees all KV
  // that was scattered before this call. The ops of the previous plan must have been issued.
  virtual void Plan(const PagedBatch& batch, KvStore& store) = 0;

  // `qkv` is [num_rows, (num_heads + 2 * num_kv_heads) * head_dim]. In place, applies RoPE to its
  // queries and keys, and QueryScaling to its queries. Then writes its keys and values to their
  // slots, converted as by Scatter().
  virtual void RotateAndStore(int layer, Rows qkv) = 0;

  // Does to `queries`, [num_rows, num_heads * head_dim], what RotateAndStore() does to the queries
  // of `layer`, and stores nothing. It is for a layer that attends to the KV of another.
  virtual void RotateQueries(int layer, Rows queries) = 0;

  // Waits for that layer's RotateAndStore(), but not for later ops. The layer's new slots may be
  // gathered only after this.
  virtual void AwaitStored(int /*layer*/) {}

  // `queries` and `out` are [num_rows, num_heads * head_dim]. A row attends to the last `window`
  // slots that its TreeMask leaves visible, or to all of them if `window` is 0. Slots past the end
  // of a sequence, or before the window of its first row, may hold anything, NaN included.
  virtual void Attend(int layer, int window, Rows queries, Rows out) = 0;
};

// Throws std::logic_error if `layout` is contiguous and a sequence of `batch` has pages that are
// not consecutive.
void CheckContiguity(const PagedBatch& batch, const PoolLayout& layout);

}  // namespace kvrelay
