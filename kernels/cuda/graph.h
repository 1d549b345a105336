#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// A CUDA graph of the work that `issue` gives to `stream`.
std::unique_ptr<Graph> CaptureGraph(const Stream& stream, const std::function<void()>& issue);

}  // namespace kvrelay::cuda
