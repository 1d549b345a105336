#pragma once

#include "kernels/tensor.h"

namespace kvrelay {

// One rank's end of the operations that all ranks of a worker do together. They are issued like ops
// of that rank's back end, may be captured in its graphs, and throw as it does.
//
// All ranks must issue the same operations in the same order, each from a thread of its own, and
// with dense f32 tensors of one shape. If a rank leaves one out, the others may wait for ever.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Replaces `x` by its sum over the ranks. All get the same bits.
  virtual void AllReduce(Rows x) = 0;

  // Replaces `x` by that of rank 0.
  virtual void Broadcast(Rows x) = 0;
};

}  // namespace kvrelay
