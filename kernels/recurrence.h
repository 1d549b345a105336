// The part of a Gated DeltaNet layer that looks at earlier tokens.
#pragma once

#include "kernels/kv_store.h"
#include "kernels/layer_shape.h"
#include "kernels/views.h"

namespace kvrelay {

// The weights of one layer, in device memory.
struct RecurrentWeights {
  Rows conv;        // [num_channels, num_conv_rows + 1]; the last column is for the newest input
  Rows log_rate;    // [1, num_heads]; a checkpoint's A_log
  Rows decay_bias;  // [1, num_heads]; a checkpoint's dt_bias
};

// Each token's channels pass through a causal convolution of each channel, and then SiLU. The
// result is its queries [num_key_heads, key_dim], its keys of that shape, and its values
// [num_heads, value_dim], which is what determines num_key_heads. Head h uses the query and the key
// h / (num_heads / num_key_heads). Each of those is divided by sqrt(its squared length + 1e-6), and
// the query by sqrt(key_dim) too. With the head's matrix S and its two gates b and a, then:
//
//   S   *= exp(-exp(log_rate) * softplus(a + decay_bias))
//   S   += key ⊗ (sigmoid(b) * (value - Sᵀ key))
//   out  = Sᵀ query
//
// Prompts and decode steps use this same form, token by token, so that it makes no difference to
// any bit where a sequence is cut into runs.
//
// It is planned once for a batch, and then run for each layer. All tensors are f32, except that
// `channels` and `gates` may be of any float type if the back end takes_16_bit_activations(). Not
// thread-safe.
class Recurrence {
 public:
  virtual ~Recurrence() = default;

  // Allocates the scratch memory for passes within `limits`. No later pass may be larger.
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // `states` is from Backend::CreateStateStore(). Otherwise as Attention::Plan(). A graph that was
  // captured under one plan follows any later plan with as many rows.
  virtual void Plan(const StateBatch& batch, KvStore& states) = 0;

  // `channels` is [num_rows, num_channels], `gates` is [num_rows, 2 * num_heads], every b and then
  // every a, and `out` is [num_rows, num_heads * value_dim]. Only `out` and the states change.
  virtual void Run(int layer, const RecurrentWeights& weights, Rows channels, Rows gates,
                   Rows out) = 0;

  // Waits for that layer's Run(), but not for later ops. Its states may be gathered only after
  // this.
  virtual void AwaitStored(int /*layer*/) {}
};

}  // namespace kvrelay
