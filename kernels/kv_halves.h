#pragma once

#include "kernels/dtype.h"
#include "kernels/views.h"

namespace kvrelay {

enum class KvHalf { kKeys, kValues };

// A second interface of a KvStore in host memory, where moving a few tokens at a time costs nothing
// extra. A caller can then work on each run of tokens while it is in the processor's cache.
//
// The methods are KvStore's Gather() and Scatter() for the keys or the values alone. Their host
// side is [count, num_heads, head_dim], and `dtype` must be a type without scales.
class KvHalves {
 public:
  virtual void GatherHalf(const KvSlots& slots, KvHalf half, DType dtype, void* host) const = 0;
  virtual void ScatterHalf(const KvSlots& slots, KvHalf half, DType dtype, const void* host) = 0;

 protected:
  ~KvHalves() = default;
};

}  // namespace kvrelay
