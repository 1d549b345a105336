#include "kernels/cuda/cuda_matmul.h"

#include <algorithm>
#include <cstring>

namespace kvrelay::cuda {
namespace {

// Above this many rows, a product with quantised weights is bound by arithmetic, at which cuBLAS
// should be faster. It gets the weights as bf16, a slab at a time, which a large L2 cache can hold.
constexpr int kMaxTiledRows = 256;
constexpr int64_t kSlabBytes = 32 << 20;

int64_t RowBytes(const MatrixView& weights) {
  const Rows inputs = InputsFor(weights, 1);
  return inputs.stride * SizeOf(inputs.dtype);
}

// Weights with an order of their own need a second copy of the inputs, after the first.
int64_t InputBytes(const MatrixView& weights) {
  return RowBytes(weights) * (weights.input_order != nullptr ? 2 : 1);
}

int SlabRows(const MatrixView& weights) {
  return static_cast<int>(std::min<int64_t>(
      weights.num_rows, RoundUp(DivideUp(kSlabBytes, RowBytes(weights)), 8 * kPairOutputs)));
}

}  // namespace

MatrixView StackedShape(std::span<const HostMatrix> parts) {
  MatrixView shape{.num_cols = parts[0].num_cols, .dtype = parts[0].dtype};
  for (const HostMatrix& part : parts) shape.num_rows += part.num_rows;
  return shape;
}

std::span<const std::byte> RowsOf(const HostMatrix& part, std::vector<std::byte>& transposed) {
  const size_t size = SizeOf(part.dtype), num_rows = part.num_rows, num_cols = part.num_cols;
  const std::span stored(static_cast<const std::byte*>(part.data), num_rows * num_cols * size);
  if (!part.transposed) return stored;
  transposed.resize(stored.size());
  // In bands of columns, so that what is read of each stays in the cache for the next rows.
  constexpr size_t kBand = 64;
  for (size_t band = 0; band < num_cols; band += kBand) {
    for (size_t row = 0; row < num_rows; ++row) {
      for (size_t col = band; col < std::min(band + kBand, num_cols); ++col) {
        std::memcpy(&transposed[(row * num_cols + col) * size],
                    &stored[(col * num_rows + row) * size], size);
      }
    }
  }
  return transposed;
}

void MatMulRunner::Note(const MatrixView& weights) {
  max_input_bytes_ = std::max(max_input_bytes_, InputBytes(weights));
  if (!weights.is_quantized) return;
  max_scratch_bytes_ = std::max({max_scratch_bytes_, SlabRows(weights) * RowBytes(weights),
                                 TiledScratchBytes(num_tiled_blocks_)});
}

void MatMulRunner::Reserve(int num_rows) {
  inputs_.Fix(num_rows * max_input_bytes_);
  scratch_.Fix(max_scratch_bytes_);
}

Rows MatMulRunner::Inputs(const MatMulOp& op) {
  const MatrixView& weights = ViewOf(*op.weights);
  Rows inputs = InputsFor(weights, op.x.num_rows);
  inputs.data = inputs_.Get(inputs.num_rows * InputBytes(weights));
  return inputs;
}

void MatMulRunner::Multiply(const MatMulOp& op) {
  const MatrixView& weights = ViewOf(*op.weights);
  const Rows out{op.out.data, op.x.num_rows, weights.num_rows, op.out.stride};
  if (out.num_rows == 0 || out.num_cols == 0) return;
  Rows x = Inputs(op);
  if (weights.input_order != nullptr) {
    const Rows gathered = x.Slice(x.num_rows, x.num_rows);
    LaunchInputGather(weights, x, gathered, stream_);
    x = gathered;
  }
  const float* const bias = op.bias.row(0);
  const ProductView product{x, weights, bias, op.mode, out};
  if (HasSlices(weights) && x.num_rows <= kMaxStreamedRows) {
    return LaunchStreamedProduct(product, stream_);
  }
  if (weights.is_quantized && x.num_rows <= kMaxTiledRows) {
    auto* const scratch = scratch_.Get(TiledScratchBytes(num_tiled_blocks_));
    return LaunchTiledProduct(product, num_tiled_blocks_, reinterpret_cast<float*>(scratch),
                              stream_);
  }

  if (bias != nullptr) LaunchBias(bias, op.mode, out, stream_);
  const bool adds = bias != nullptr || op.mode == WriteMode::kAdd;
  if (!weights.is_quantized) {
    const Rows rows{const_cast<std::byte*>(weights.data), weights.num_rows, weights.num_cols,
                    weights.num_cols, x.dtype};
    return cublas_.Multiply(x, rows, weights.num_cols, adds, out);
  }
  const int slab_rows = SlabRows(weights);
  Rows slab = InputsFor(weights, slab_rows);
  slab.data = scratch_.Get(slab_rows * RowBytes(weights));
  for (int first = 0; first < weights.num_rows; first += slab_rows) {
    const int count = std::min(slab_rows, weights.num_rows - first);
    LaunchDequantize(weights, first, count, slab, stream_);
    cublas_.Multiply(x, slab, weights.num_cols, adds, out.Columns(first, count));
  }
}

}  // namespace kvrelay::cuda
