// Reading rows of weights.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/patch.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// The patches of a warp make up one block of two panels.
__device__ int LaneOutput() { return Lane() / 4 * kPatchOutputs; }
__device__ int LaneInput() { return Lane() % 4 * kEight; }

struct EmbeddingWork {
  MatrixView table;
  const int32_t* ids;
  WriteMode mode;
  Rows out;
};

__global__ void Embed(EmbeddingWork work) {
  const MatrixView& table = work.table;
  const int row = static_cast<int>(blockIdx.x), id = work.ids[row];
  for (int col = Thread() * kEight; col < table.num_cols; col += kThreads * kEight) {
    const int count = table.num_cols - col;
    Eight weights = {};
    if (table.format == WeightFormat::kAsStored) {
      weights = LoadEight(table.data, table.dtype, int64_t{id} * table.num_cols + col, count);
    } else {
      const Patch patch(table, id - id % kPatchOutputs, col);
      KVRELAY_UNROLL
      for (int o = 0; o < kPatchOutputs; ++o) {
        if (o == id % kPatchOutputs) weights = patch.Weights(o);
      }
    }
    float* const out = work.out.row(row) + col;
    StoreEight(work.mode == WriteMode::kAdd ? weights + LoadEight(out, count) : weights, out,
               count);
  }
}

struct DequantizingWork {
  MatrixView weights;
  int first_row;
  int num_rows;
  Rows out;
};

__global__ void Dequantize(DequantizingWork work) {
  const int row = static_cast<int>(blockIdx.x) * kPairOutputs + LaneOutput();
  const int block = static_cast<int>(blockIdx.y) * kWarps + Warp();
  if (block * kBlockInputs >= work.weights.num_cols) return;
  const int col = block * kBlockInputs + LaneInput();
  const Patch patch(work.weights, work.first_row + row, col);
  auto* const out = work.out.row<__nv_bfloat16>(0) + col;
  KVRELAY_UNROLL
  for (int o = 0; o < kPatchOutputs; ++o) {
    if (row + o < work.num_rows) StoreEight(patch.Weights(o), out + (row + o) * work.out.stride);
  }
}

}  // namespace

void LaunchEmbed(const MatrixView& table, const int32_t* ids, WriteMode mode, Rows out,
                 const Stream& stream) {
  Launch(Embed, {dim3(out.num_rows), kThreads}, stream, {table, ids, mode, out});
}

void LaunchDequantize(const MatrixView& weights, int first_row, int num_rows, Rows out,
                      const Stream& stream) {
  const dim3 grid(BlocksFor(num_rows, kPairOutputs),
                  BlocksFor(weights.num_cols, kWarps * kBlockInputs));
  Launch(Dequantize, {grid, kThreads}, stream, {weights, first_row, num_rows, out});
}

}  // namespace kvrelay::cuda
