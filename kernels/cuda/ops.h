#pragma once

#include "kernels/cuda/cuda_matmul.h"
#include "kernels/cuda/runtime.h"
#include "kernels/ops.h"

namespace kvrelay::cuda {

// The parts of a CUDA back end that its ops use. All belong to `stream`.
struct OpContext {
  const Stream& stream;
  Uploader& uploader;
  Scratch& indices;  // Holds an op's list of token ids or row indices on the device.
  MatMulRunner& matmul;
};

// Queue the work of Backend::Run() and of Backend::RunFused().
void LaunchOp(const Op& op, const OpContext& context);
void LaunchFusedOp(const Op& producer, const MatMulOp& product, const OpContext& context);

}  // namespace kvrelay::cuda
