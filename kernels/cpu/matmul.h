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

  // The weights must be a CpuMatrix. A `producer`, if there is one, must be an op that
  // KernelTable::run_rows takes. It writes each row of op.x just before that row is packed, while
  // it is in the core's cache.
  void Run(const MatMulOp& op, const Op* producer);

 private:
  void Multiply(const Op* producer, Rows x, const PackedMatrix& weights,
                const ProductOutput& output);
  void Multiply(const Op* producer, Rows x, const QuantizedMatrix& weights,
                const ProductOutput& output);

  // Calls task(block, panels) for each block of rows and each of some strips of the panels.
  template <class Task>
  void RunTasks(int num_rows, int num_blocks, int num_panels, int panel_cycles, const Task& task);

  const KernelTable& kernels_;
  ThreadPool& pool_;
  Scratch<float> packed_x_;
  Scratch<std::byte> rounded_x_;
};

}  // namespace kvrelay
