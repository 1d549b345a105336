#pragma once

#include "kernels/tensor.h"

namespace kvrelay {

// One rank's end of the operations that all ranks of a worker do together. They are issued like ops
// of that rank's back end, may be captured in its graphs, and throw as it does.
//
// All ranks must issue the same operations in the same order, each from a thread of its own, and
// with dense tensors of one shape and type, which is f32 or bf16. If a rank leaves one out, the
// others may wait for ever.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Replaces `x` by its sum over the ranks. All get the same bits. In bf16, the sum may be
  // rounded after each rank's part is added.
  virtual void AllReduce(Rows x) = 0;

  // Replaces `x` by that of rank 0.
  virtual void Broadcast(Rows x) = 0;
};

}  // namespace kvrelay
