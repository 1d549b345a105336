// Our own matrix products, as functions that queue them. All pointers are to device memory.
#pragma once

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

// Whether these kernels can read the weights.
constexpr bool HasSlices(const MatrixView& weights) {
  return weights.is_quantized || (weights.dtype != DType::kF32 && weights.num_cols % 8 == 0);
}

// The shape and type of a product's input, padded with zeros to whole blocks. It has no data.
inline Rows InputsFor(const MatrixView& weights, int num_rows) {
  const auto num_cols = static_cast<int>(RoundUp(weights.num_cols, kBlockInputs));
  return {nullptr, num_rows, num_cols, num_cols, weights.input_type()};
}

struct ProductView {
  Rows x;  // As InputsFor() describes.
  MatrixView weights;
  const float* bias = nullptr;
  WriteMode mode = WriteMode::kOverwrite;
  Rows out;  // In f32 or bf16.
};

// For the rows of a small decode step, where only the bandwidth for the weights counts.
inline constexpr int kMaxStreamedRows = 16;
void LaunchStreamedProduct(const ProductView& product, const Stream& stream);

// Room for unfinished sums: enough for every processor's tile of a wide product.
inline constexpr int kSumsPerProcessor = 128 * 256;
struct SumScratch {
  float* data = nullptr;
  int num_processors = 0;

  constexpr int64_t num_floats() const { return int64_t{num_processors} * kSumsPerProcessor; }
};

// For up to kTileRows rows, with quantised weights.
inline constexpr int kTileRows = 64;
inline constexpr int kTileOutputs = 128;
void LaunchTiledProduct(const ProductView& product, SumScratch scratch, const Stream& stream);

// For any number of rows, with quantised weights, which are rounded to bf16.
void LaunchWideProduct(const ProductView& product, SumScratch scratch, const Stream& stream);

// The same on a stream that has warpgroups. They need the inputs in another order, which this first
// writes to `reordered`. That has the shape and type of product.x, and may be product.x.
void LaunchWarpgroupsProduct(const ProductView& product, Rows reordered, SumScratch scratch,
                             const Stream& stream);

// The two kernels around cuBLASLt's FP8 product.

// A product's bf16 inputs as E4M3. Each row has a scale, which takes its largest magnitude to 448.
struct Fp8Inputs {
  std::byte* codes = nullptr;  // [row][column], padding included
  float* scales = nullptr;
};
void LaunchFp8Quantization(Rows x, Fp8Inputs out, const Stream& stream);

// Multiplies `sums`, which are a piece of the product from `first_row` and `first_output` on, by
// the scales of their rows and their weights, and writes the results.
struct Fp8Sums {
  ProductView product;
  const float* row_scales;
  Rows sums;
  int first_row;
  int first_output;
};
void LaunchFp8Scaling(const Fp8Sums& piece, const Stream& stream);

}  // namespace kvrelay::cuda
