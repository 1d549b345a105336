#pragma once

#include "kernels/cuda/runtime.h"
#include "kernels/tensor.h"

namespace kvrelay::cuda {

// Queues a copy between rows of the same shape, each of any float type.
void LaunchRowConversion(Rows x, Rows out, const Stream& stream);

}  // namespace kvrelay::cuda
