// The kernels before and after cuBLASLt's FP8 product.
#include <cuda_fp8.h>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kThreadOutputs = 4;

struct QuantizingWork {
  Rows x;
  Fp8Inputs out;
};

// A block for each row, which it reads twice. An input that is not finite becomes NaN.
__global__ void QuantizeRows(QuantizingWork work) {
  constexpr float kLargestFp8 = 448;
  const int row = static_cast<int>(blockIdx.x), num_cols = work.x.num_cols;
  const auto* const x = work.x.row<__nv_bfloat16>(row);
  AwaitEarlierKernels();
  float largest = 1e-30F;  // Keeps the factor finite.
  for (int col = Thread() * kEight; col < num_cols; col += kThreads * kEight) {
    const Eight values = LoadEight(x + col);
    KVRELAY_UNROLL
    for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  }
  largest = BlockReduce<kWarps>(largest, [](float a, float b) { return fmaxf(a, b); });
  if (Thread() == 0) work.out.scales[row] = largest / kLargestFp8;

  const float factor = kLargestFp8 / largest;
  for (int col = Thread() * kEight; col < num_cols; col += kThreads * kEight) {
    const Eight values = LoadEight(x + col) * factor;
    Pack<__nv_fp8x2_storage_t, kEight / 2> codes;
    KVRELAY_UNROLL
    for (int i = 0; i < kEight / 2; ++i) {
      codes.at[i] = __nv_cvt_float2_to_fp8x2({values.at[2 * i], values.at[2 * i + 1]},
                                             __NV_SATFINITE, __NV_E4M3);
    }
    Store(codes, work.out.codes + int64_t{row} * num_cols + col);
  }
}

// A thread takes four outputs of a row, which lie a block's width apart. All its loads come before
// any store, which they would otherwise have to wait for.
__global__ void ScaleSums(Fp8Sums piece) {
  const ProductView& product = piece.product;
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * kThreadOutputs * kThreads + Thread();
  const int num_cols = Min(piece.sums.num_cols, product.out.num_cols - piece.first_output);
  const int out_row = piece.first_row + row;
  const float row_scale = piece.row_scales[out_row];
  float results[kThreadOutputs];
  KVRELAY_UNROLL
  for (int i = 0; i < kThreadOutputs; ++i) {
    const int col = Min(first + i * kThreads, num_cols - 1), output = piece.first_output + col;
    results[i] = piece.sums.row(row)[col] * product.weights.fp8_scales.data[output] * row_scale;
    if (product.bias != nullptr) results[i] += product.bias[output];
    if (product.mode == WriteMode::kAdd) results[i] += LoadOne(product.out, out_row, output);
  }
  KVRELAY_UNROLL
  for (int i = 0; i < kThreadOutputs; ++i) {
    const int col = first + i * kThreads;
    if (col < num_cols) StoreOne(results[i], product.out, out_row, piece.first_output + col);
  }
}

}  // namespace

void LaunchFp8Quantization(Rows x, Fp8Inputs out, const Stream& stream) {
  LaunchEarly(QuantizeRows, {dim3(x.num_rows), kThreads, kWarps * sizeof(float)}, stream, {x, out});
}

void LaunchFp8Scaling(const Fp8Sums& piece, const Stream& stream) {
  const dim3 grid(piece.sums.num_rows, BlocksFor(piece.sums.num_cols, kThreadOutputs * kThreads));
  Launch(ScaleSums, {grid, kThreads}, stream, piece);
}

}  // namespace kvrelay::cuda
