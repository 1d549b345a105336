// Reading rows of weights, and the product with quantised ones.
#include "kernels/cuda/device_math.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kQuadBytes = kBlockOutputs * kQuadInputs;

__device__ const std::byte* BlockOf(const MatrixView& weights, int panel, int block) {
  const int64_t index = panel * DivideUp(weights.num_cols, kBlockInputs) + block;
  return weights.data + index * BlockBytes(weights.format);
}

// The bytes that hold a quad of all 16 outputs.
__device__ const std::byte* QuadOf(const std::byte* block, WeightFormat format, int quad) {
  return block + kBlockScaleBytes + (format == WeightFormat::kInt4 ? quad / 2 : quad) * kQuadBytes;
}

__device__ float IntegerOf(std::byte byte, WeightFormat format, int quad) {
  if (format == WeightFormat::kInt8) return static_cast<int8_t>(byte);
  return static_cast<float>((static_cast<int>(byte) >> quad % 2 * 4 & 15) - kInt4Offset);
}

__device__ float WeightAt(const MatrixView& weights, int row, int col) {
  if (weights.format == WeightFormat::kAsStored) {
    return LoadElement(weights.data, weights.dtype, int64_t{row} * weights.num_cols + col);
  }
  const std::byte* block = BlockOf(weights, row / kBlockOutputs, col / kBlockInputs);
  const int output = row % kBlockOutputs, quad = col % kBlockInputs / kQuadInputs;
  const std::byte byte =
      QuadOf(block, weights.format, quad)[output * kQuadInputs + col % kQuadInputs];
  return LoadElement(block, DType::kF16, output) * IntegerOf(byte, weights.format, quad);
}

struct EmbeddingWork {
  MatrixView table;
  const int32_t* ids;
  WriteMode mode;
  Rows out;
};

__global__ void Embed(EmbeddingWork work) {
  const int row = static_cast<int>(blockIdx.x);
  float* out = RowOf(work.out, row);
  for (int col = Thread(); col < work.table.num_cols; col += kThreads) {
    const float weight = WeightAt(work.table, work.ids[row], col);
    out[col] = work.mode == WriteMode::kAdd ? out[col] + weight : weight;
  }
}

struct DequantizingWork {
  MatrixView weights;
  int first_row;
  void* out;
};

__global__ void Dequantize(DequantizingWork work) {
  const int row = static_cast<int>(blockIdx.x), num_cols = work.weights.num_cols;
  for (int col = Thread(); col < num_cols; col += kThreads) {
    StoreElement(WeightAt(work.weights, work.first_row + row, col), work.out, DType::kBF16,
                 int64_t{row} * num_cols + col);
  }
}

constexpr int kProductRows = 4;
constexpr int kLaneOutputs = 4;

struct ProductWork {
  Rows x;
  MatrixView weights;
  const float* bias;
  WriteMode mode;
  Rows out;
};

struct LaneBytes {
  std::byte bytes[kLaneOutputs][kQuadInputs];
};

struct LaneScales {
  __half scales[kLaneOutputs];
};

// A block of threads takes a panel and up to four rows. Its warps take turns at the panel's blocks,
// and each lane reads 16 bytes of one: a quad of four outputs.
__global__ void MultiplyQuantized(ProductWork work) {
  const MatrixView& weights = work.weights;
  const int panel = static_cast<int>(blockIdx.x),
            first_row = static_cast<int>(blockIdx.y) * kProductRows;
  const int num_rows = Min(kProductRows, work.x.num_rows - first_row);
  const int quad = Lane() / 4, first_output = Lane() % 4 * kLaneOutputs;

  float sums[kProductRows][kLaneOutputs] = {};
  for (int b = Warp(); b * kBlockInputs < weights.num_cols; b += kWarps) {
    const std::byte* block = BlockOf(weights, panel, b);
    const auto own =
        LoadAs<LaneBytes>(QuadOf(block, weights.format, quad) + first_output * kQuadInputs);
    const auto scales = LoadAs<LaneScales, uint2>(block + first_output * sizeof(__half));
    KVRELAY_UNROLL
    for (int k = 0; k < kQuadInputs; ++k) {
      const int col = b * kBlockInputs + quad * kQuadInputs + k;
      KVRELAY_UNROLL
      for (int r = 0; r < kProductRows; ++r) {
        const float x =
            r < num_rows && col < weights.num_cols ? RowOf(work.x, first_row + r)[col] : 0;
        KVRELAY_UNROLL
        for (int o = 0; o < kLaneOutputs; ++o) {
          sums[r][o] +=
              x * (Widen(scales.scales[o]) * IntegerOf(own.bytes[o][k], weights.format, quad));
        }
      }
    }
  }

  float* partial = SharedMemory<float>();  // [kWarps][kProductRows][kBlockOutputs]
  KVRELAY_UNROLL
  for (int r = 0; r < kProductRows; ++r) {
    KVRELAY_UNROLL
    for (int o = 0; o < kLaneOutputs; ++o) {
      const float sum = WarpSum(sums[r][o], /*lowest=*/4);
      if (quad == 0) partial[(Warp() * kProductRows + r) * kBlockOutputs + first_output + o] = sum;
    }
  }
  SyncBlock();
  const int row = Thread() / kBlockOutputs, col = panel * kBlockOutputs + Thread() % kBlockOutputs;
  if (row >= num_rows || col >= weights.num_rows) return;
  float sum = work.bias != nullptr ? work.bias[col] : 0;
  for (int warp = 0; warp < kWarps; ++warp)
    sum += partial[warp * kProductRows * kBlockOutputs + Thread()];
  float& out = RowOf(work.out, first_row + row)[col];
  out = work.mode == WriteMode::kAdd ? out + sum : sum;
}

}  // namespace

void LaunchEmbed(const MatrixView& table, const int32_t* ids, WriteMode mode, Rows out,
                 const Stream& stream) {
  Launch(Embed, {dim3(out.num_rows), kThreads}, stream, {table, ids, mode, out});
}

void LaunchDequantize(const MatrixView& weights, int first_row, int num_rows, void* out,
                      const Stream& stream) {
  Launch(Dequantize, {dim3(num_rows), kThreads}, stream, {weights, first_row, out});
}

void LaunchQuantizedProduct(Rows x, const MatrixView& weights, const float* bias, WriteMode mode,
                            Rows out, const Stream& stream) {
  const dim3 grid(BlocksFor(weights.num_rows, kBlockOutputs), BlocksFor(x.num_rows, kProductRows));
  Launch(MultiplyQuantized, {grid, kThreads, kWarps * kProductRows * kBlockOutputs * sizeof(float)},
         stream, {x, weights, bias, mode, out});
}

}  // namespace kvrelay::cuda
