// Reading rows of weights, and putting inputs in the order of their columns.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/patch.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;

// The reverse of LoadInputs().
__device__ void StoreByInput(const MatrixView& matrix, const Eight& values, float* out, int col) {
  if (matrix.input_order == nullptr) return StoreEight(values, out + col, matrix.num_cols - col);
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) {
    if (col + i < matrix.num_cols) out[matrix.input_order[col + i]] = values.at[i];
  }
}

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
    if (!table.is_quantized) {
      weights = LoadEight(table.data, table.dtype, int64_t{id} * table.num_cols + col, count);
    } else {
      const Pack<Eight, 2> pair = DecodePatch(table, id - id % 2, col);
      weights = id % 2 == 0 ? pair.at[0] : pair.at[1];
    }
    float* const out = work.out.row(row);
    if (work.mode == WriteMode::kAdd) weights = weights + LoadInputs(table, out, col);
    StoreByInput(table, weights, out, col);
  }
}

struct GatheringWork {
  MatrixView weights;
  Rows x;
  Rows out;
};

__global__ void GatherInputs(GatheringWork work) {
  const int row = static_cast<int>(blockIdx.x);
  const int col = static_cast<int>(blockIdx.y) * kThreads + Thread();
  if (col >= work.out.num_cols) return;
  const int input = col < work.weights.num_cols ? work.weights.input_order[col] : col;
  work.out.row<uint16_t>(row)[col] = work.x.row<uint16_t>(row)[input];
}

}  // namespace

void LaunchEmbed(const MatrixView& table, const int32_t* ids, WriteMode mode, Rows out,
                 const Stream& stream) {
  Launch(Embed, {dim3(out.num_rows), kThreads}, stream, {table, ids, mode, out});
}

void LaunchInputGather(const MatrixView& weights, Rows x, Rows out, const Stream& stream) {
  Launch(GatherInputs, {dim3(out.num_rows, BlocksFor(out.num_cols, kThreads)), kThreads}, stream,
         {weights, x, out});
}

}  // namespace kvrelay::cuda
