#pragma once

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Packs the rows of a matrix product into tiles, and cuts the product into tasks. It cuts between
// outputs only, never within a sum. Not thread-safe.
class MatMulRunner {
 public:
  MatMulRunner(const KernelTable& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // As Backend::MatMul().
  void Run(Rows x, const PackedMatrix& weights, const float* bias, WriteMode mode, Rows out);

 private:
  const KernelTable& kernels_;
  ThreadPool& pool_;
  Scratch<float> packed_x_;
};

}  // namespace kvrelay
