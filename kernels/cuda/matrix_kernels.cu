// Reading rows of weights, and the product with quantised ones.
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

constexpr int kGroupRows = 8;
static_assert(kGroupRows * kPairOutputs == kThreads, "a thread finishes one element of a group");

struct ProductWork {
  Rows x;
  MatrixView weights;
  const float* bias;
  WriteMode mode;
  Rows out;
};

// Adds one block's share to a lane's sums: of its patch's outputs, for two rows of each group.
// The integers are the left operand and the rows the right. A product does not care in which order
// its terms come, so a lane's quad of inputs stands wherever its fragments have their four.
template <int kGroups>
__device__ void AddBlock(const ProductWork& work, const Patch& patch, int input,
                         float (&sums)[kGroups][kPatchOutputs][2]) {
  Pack<uint32_t, 4> x[kGroups] = {};
  KVRELAY_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const int row = group * kGroupRows + Lane() / 4;
    if (row >= work.out.num_rows) continue;
    x[group] = Load<Pack<uint32_t, 4>>(work.x.row<const __nv_bfloat16>(row) + input);
  }
  KVRELAY_UNROLL
  for (int o = 0; o < kPatchOutputs; o += 2) {
    const uint32_t low[4] = {patch.Pair(o, 0), patch.Pair(o + 1, 0), patch.Pair(o, 2),
                             patch.Pair(o + 1, 2)};
    const uint32_t high[4] = {patch.Pair(o, 4), patch.Pair(o + 1, 4), patch.Pair(o, 6),
                              patch.Pair(o + 1, 6)};
    KVRELAY_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      float dots[4] = {};
      MultiplyAdd<__nv_bfloat16>(low, {x[group].at[0], x[group].at[1]}, dots);
      MultiplyAdd<__nv_bfloat16>(high, {x[group].at[2], x[group].at[3]}, dots);
      KVRELAY_UNROLL
      for (int i = 0; i < 4; ++i) sums[group][o + i / 2][i % 2] += patch.Scale(o + i / 2) * dots[i];
    }
  }
}

// A block of threads takes two panels, and its warps take turns at their blocks of weights.
template <int kGroups>
__global__ void __launch_bounds__(kThreads) MultiplyQuantized(ProductWork work) {
  constexpr int kStep = kWarps * kBlockInputs;
  const MatrixView& weights = work.weights;
  const int first_output = static_cast<int>(blockIdx.x) * kPairOutputs;
  const auto fetch = [&](int block_input) {
    const int output = block_input < weights.num_cols ? first_output + LaneOutput() : INT32_MAX;
    return Patch(weights, output, block_input + LaneInput());
  };
  float sums[kGroups][kPatchOutputs][2] = {};
  Patch next = fetch(Warp() * kBlockInputs);
  for (int input = Warp() * kBlockInputs; input < weights.num_cols; input += kStep) {
    const Patch patch = next;
    next = fetch(input + kStep);
    AddBlock(work, patch, input + LaneInput(), sums);
  }

  auto* const partials = SharedMemory<float[kGroupRows][kPairOutputs]>();  // [kWarps]
  KVRELAY_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kPatchOutputs; ++i) {
      partials[Warp()][Lane() % 4 * 2 + i % 2][LaneOutput() + i / 2] = sums[group][i / 2][i % 2];
    }
    SyncBlock();
    const int row = group * kGroupRows + Warp(), col = first_output + Lane();
    if (row < work.out.num_rows && col < weights.num_rows) {
      float sum = work.bias != nullptr ? work.bias[col] : 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][Warp()][Lane()];
      float& out = work.out.row(row)[col];
      out = work.mode == WriteMode::kAdd ? out + sum : sum;
    }
    SyncBlock();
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

void LaunchQuantizedProduct(Rows x, const MatrixView& weights, const float* bias, WriteMode mode,
                            Rows out, const Stream& stream) {
  const auto kernel = out.num_rows <= kGroupRows ? MultiplyQuantized<1>
                      : out.num_rows <= 3 * kGroupRows
                          ? MultiplyQuantized<3>
                          : MultiplyQuantized<kMaxQuantizedRows / kGroupRows>;
  Launch(kernel,
         {BlocksFor(weights.num_rows, kPairOutputs), kThreads, kWarps * kThreads * sizeof(float)},
         stream, {x, weights, bias, mode, out});
}

}  // namespace kvrelay::cuda
