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
  return {nullptr, num_rows, num_cols, num_cols,
          weights.is_quantized ? DType::kBF16 : weights.dtype};
}

struct ProductView {
  Rows x;  // As InputsFor() describes.
  MatrixView weights;
  const float* bias = nullptr;
  WriteMode mode = WriteMode::kOverwrite;
  Rows out;

  constexpr void Write(int row, int col, float sum) const {
    if (bias != nullptr) sum += bias[col];
    float& target = out.row(row)[col];
    target = mode == WriteMode::kAdd ? target + sum : sum;
  }
};

// For the rows of a small decode step, where only the bandwidth for the weights counts.
inline constexpr int kMaxStreamedRows = 16;
void LaunchStreamedProduct(const ProductView& product, const Stream& stream);

// For any number of rows, with quantised weights. If the result has fewer tiles than `num_blocks`,
// the inputs are split among blocks too, which leave their sums in `scratch`.
inline constexpr int kTileRows = 64;
inline constexpr int kTileOutputs = 128;
inline constexpr int kTiledBlocksPerProcessor = 3;
constexpr int64_t TiledScratchBytes(int num_blocks) {
  return int64_t{num_blocks} * kTileRows * kTileOutputs * sizeof(float);
}
void LaunchTiledProduct(const ProductView& product, int num_blocks, float* scratch,
                        const Stream& stream);

}  // namespace kvrelay::cuda
