#pragma once

#include "kernels/accelerator.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// As Accelerator::MeasureCeilings().
DeviceCeilings MeasureCeilings(int64_t size_bytes, const Stream& stream);

}  // namespace kvrelay::cuda
