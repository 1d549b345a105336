// One block's product of up to kTileRows rows with kTileOutputs outputs. The rows go through shared
// memory, because every warp needs them. Each warp reads the weights of its own outputs.
#pragma once

#include "kernels/cuda/weight_slices.h"

namespace kvrelay::cuda {

inline constexpr int kTileThreads = 128;
inline constexpr int kStageSteps = 4;
// The registers hold the weights of up to one stage. Those of the next few wait in the L2 cache.
inline constexpr int kPrefetchedStages = 3;

// The inputs of kStageSteps. The padding keeps two neighbouring rows in different banks.
inline constexpr int kStageStride = (kStageSteps + 1) * kBlockInputs;
struct InputStage {
  uint16_t rows[kTileRows][kStageStride];
};
inline constexpr int kTileSharedBytes = 2 * sizeof(InputStage);

// In the end, the same memory holds the results.
struct TileSums {
  float rows[kTileRows][kTileOutputs + 8];
};
static_assert(sizeof(TileSums) <= kTileSharedBytes);

struct ProductTile {
  Rows x;
  const MatrixView& weights;
  int num_rows;
  int first_output;
  int first_step;  // A multiple of kStageSteps, as is end_step unless it is the last.
  int end_step;
};

// The tile has up to kRows rows, and its row r is row `input_row(r)` of tile.x. Calls
// `write(r, output, sum)` for each result. Of what other kernels write, only `input_row` is used
// before AwaitEarlierKernels().
template <typename Slices, int kRows, typename InputRow, typename Write>
__device__ void MultiplyTile(const ProductTile& tile, InputRow input_row, Write write) {
  constexpr int kGroups = kRows / kGroupRows;
  constexpr int kTeam = 8, kPassRows = kTileThreads / kTeam;
  constexpr int kPasses = kRows / kPassRows;
  const auto stage_of = [](unsigned step) -> InputStage& {
    return SharedMemory<InputStage>()[step / kStageSteps % 2];
  };
  const uint16_t* own_rows[kPasses];  // A row that does not exist repeats the last that does.
  KVRELAY_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = input_row(Min(pass * kPassRows + Thread() / kTeam, tile.num_rows - 1));
    own_rows[pass] = tile.x.row<uint16_t>(row);
  }
  const auto fetch = [&](int step) {
    uint16_t* const own = &stage_of(step).rows[Thread() / kTeam][Thread() % kTeam * kEight];
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int input = step * kBlockInputs + (half * kTeam + Thread() % kTeam) * kEight;
      const bool exists = input < tile.x.num_cols;
      KVRELAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        CopyAsync(own + pass * kPassRows * kStageStride + half * kTeam * kEight,
                  own_rows[pass] + (exists ? input : 0), exists);
      }
    }
    CommitCopies();
  };

  const int first_output = tile.first_output + Warp() * 2 * kBlockOutputs;
  const Slices weights[2] = {{tile.weights, first_output},
                             {tile.weights, first_output + kBlockOutputs}};
  const auto prefetch = [&](int step) {
    if (step >= tile.end_step) return;
    weights[0].template PrefetchSteps<kStageSteps>(step);
    weights[1].template PrefetchSteps<kStageSteps>(step);
  };
  for (int i = 0; i < kPrefetchedStages; ++i) prefetch(tile.first_step + i * kStageSteps);
  AwaitEarlierKernels();
  fetch(tile.first_step);

  float sums[kGroups][2][4] = {};
  for (int step = tile.first_step; step < tile.end_step; step += kStageSteps) {
    typename Slices::Slice slices[kStageSteps][2];
    const auto read = [&](int i) {
      slices[i][0] = weights[0].Read(step + i);
      slices[i][1] = weights[1].Read(step + i);
    };
    // Decoding needs registers too, so the last steps are read once the first have made room.
    constexpr int kHeldSteps = kIsDecoded<Slices> ? 2 : kStageSteps;
    KVRELAY_UNROLL
    for (int i = 0; i < kHeldSteps; ++i) read(i);
    prefetch(step + kPrefetchedStages * kStageSteps);
    AwaitCopies<0>();
    SyncBlock();
    if (step + kStageSteps < tile.end_step) fetch(step + kStageSteps);
    KVRELAY_UNROLL
    for (int i = 0; i < kStageSteps; ++i) {
      // This also keeps the compiler from mixing the steps, which would take too many registers.
      if (step + i >= tile.end_step) break;
      const auto first = weights[0].OperandOf(slices[i][0]);
      const auto second = weights[1].OperandOf(slices[i][1]);
      if (i + kHeldSteps < kStageSteps) read(i + kHeldSteps);
      KVRELAY_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const auto inputs = Load<uint4>(
            &stage_of(step).rows[group * kGroupRows + Lane() / 4][i * kBlockInputs + LaneInput()]);
        first.AddProduct(inputs, sums[group][0]);
        second.AddProduct(inputs, sums[group][1]);
      }
    }
  }
  LetNextKernelStart();

  SyncBlock();
  KVRELAY_UNROLL
  for (int i = 0; i < kGroups * 8; ++i) {
    const int output = (2 * Warp() + i / 4 % 2) * kBlockOutputs + SumOutput(i % 4);
    SharedMemory<TileSums>()->rows[i / 8 * kGroupRows + SumRow(i % 4)][output] =
        sums[i / 8][i / 4 % 2][i % 4];
  }
  SyncBlock();
  static_assert(kTileOutputs == kTileThreads);
  const int output = tile.first_output + Thread();
  KVRELAY_UNROLL_BY(4)
  for (int row = 0; row < tile.num_rows && output < tile.weights.num_rows; ++row) {
    write(row, output, SharedMemory<TileSums>()->rows[row][Thread()]);
  }
}

// Calls `launch` with the std::integral_constant of the smallest kRows that holds `num_rows`, or of
// the largest.
template <typename Launcher>
void WithTileRows(int num_rows, Launcher launch) {
  if (num_rows <= kTileRows / 4) return launch(std::integral_constant<int, kTileRows / 4>());
  if (num_rows <= kTileRows / 2) return launch(std::integral_constant<int, kTileRows / 2>());
  launch(std::integral_constant<int, kTileRows>());
}

}  // namespace kvrelay::cuda
