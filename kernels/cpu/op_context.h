#pragma once

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/weight_store.h"

namespace kvrelay {

// The parts of a CPU back end that its ops use.
struct CpuOpContext {
  ThreadPool& pool;
  MatMulRunner& matmul;
  WeightStore* weight_store;  // Null if the weights are in the process's own memory.

  // As MatMulRunner::Run().
  void Multiply(const MatMulOp& op, const Op* producer) const {
    matmul.Run(op, producer);
    CheckUnchanged(static_cast<const CpuMatrix&>(*op.weights));
  }

  // An op must call this after it has read a matrix, because a stored one can change on disk.
  void CheckUnchanged(const CpuMatrix& matrix) const {
    if (weight_store != nullptr) weight_store->CheckUnchanged(matrix.data());
  }
};

}  // namespace kvrelay
