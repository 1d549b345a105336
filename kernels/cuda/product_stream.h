// One block's product of a few rows with 16 outputs. Its warps take turns at the inputs, and the
// weights go from memory straight to their registers.
#pragma once

#include "kernels/cuda/weight_slices.h"

namespace kvrelay::cuda {

inline constexpr int kStreamThreads = 256;
inline constexpr int kStreamWarps = kStreamThreads / kWarpSize;
inline constexpr int kStreamSharedBytes =
    sizeof(float[kStreamWarps][kMaxStreamedRows][kBlockOutputs]);

// As many as the registers allow. Quantised weights need more of those, to be unpacked.
template <typename Slices, int kGroups>
constexpr int kStreamBlocksPerProcessor =
    BlocksPerProcessor<Slices>((sizeof(typename Slices::Slice) > 24 ? 5 : 4) - kGroups);

// The block's outputs are given by blockIdx.x. It has up to kGroups groups of rows, and its row r
// is row `input_row(r)` of `x`. Calls `write(r, output, sum)` for each result. The first weights
// are read before AwaitEarlierKernels(), while the kernels that compute `x` may still run.
template <typename Slices, int kGroups, typename InputRow, typename Write>
__device__ void MultiplyStream(const Rows& x, const MatrixView& matrix, int num_rows,
                               InputRow input_row, Write write) {
  using Slice = typename Slices::Slice;
  constexpr int kTurnSteps = sizeof(Slice) > 16 ? 4 : 8, kRoundSteps = kStreamWarps * kTurnSteps;
  const int first_output = static_cast<int>(blockIdx.x) * kBlockOutputs;
  const int num_steps = x.num_cols / kBlockInputs;
  const Slices weights(matrix, first_output);

  Slice slices[kTurnSteps];
  const auto read = [&](int first) {
    KVRELAY_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) slices[i] = weights.Read(first + i);
  };
  read(Warp() * kTurnSteps);
  if (kRoundSteps < num_steps) {
    weights.template PrefetchSteps<kTurnSteps>(kRoundSteps + Warp() * kTurnSteps);
  }
  AwaitEarlierKernels();

  const uint4* inputs[kGroups];  // A row that does not exist repeats the last that does.
  KVRELAY_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const int row = input_row(Min(group * kGroupRows + Lane() / 4, num_rows - 1));
    inputs[group] = reinterpret_cast<const uint4*>(x.row<uint16_t>(row) + LaneInput());
  }
  float sums[kGroups][4] = {};
  for (int first = Warp() * kTurnSteps; first < num_steps; first += kRoundSteps) {
    // Any sooner, and the next product would read ahead while the memory is still busy.
    if (first + kRoundSteps >= num_steps) LetNextKernelStart();
    KVRELAY_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) {
      const auto operand = weights.OperandOf(slices[i]);
      const int word = (first + i) * (kBlockInputs / kEight);
      KVRELAY_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        operand.AddProduct(first + i < num_steps ? inputs[group][word] : uint4{}, sums[group]);
      }
    }
    if (first + kRoundSteps < num_steps) read(first + kRoundSteps);
  }
  LetNextKernelStart();

  auto* const partials = SharedMemory<float[kGroups * kGroupRows][kBlockOutputs]>();  // [warp]
  KVRELAY_UNROLL
  for (int i = 0; i < 4 * kGroups; ++i) {
    partials[Warp()][i / 4 * kGroupRows + SumRow(i % 4)][SumOutput(i % 4)] = sums[i / 4][i % 4];
  }
  SyncBlock();
  static_assert(kMaxStreamedRows * kBlockOutputs <= kStreamThreads);
  const int row = Thread() / kBlockOutputs, output = Thread() % kBlockOutputs;
  if (row >= num_rows || first_output + output >= matrix.num_rows) return;
  float sum = 0;
  for (int warp = 0; warp < kStreamWarps; ++warp) sum += partials[warp][row][output];
  write(row, first_output + output, sum);
}

}  // namespace kvrelay::cuda
