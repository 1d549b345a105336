#include "kernels/cuda/cuda_matmul.h"

#include <algorithm>
#include <cstring>

namespace kvrelay::cuda {
namespace {

// For many rows, quantised weights are widened a slab at a time, which a large L2 cache can hold.
constexpr int64_t kSlabBytes = 32 << 20;

bool IsQuantized(const MatrixView& weights) { return weights.format != WeightFormat::kAsStored; }

// Without the data.
TypedRows InputsFor(const MatrixView& weights) {
  const int64_t stride = RoundUp(weights.num_cols, kBlockInputs);
  return {nullptr, IsQuantized(weights) ? DType::kBF16 : weights.dtype, stride,
          static_cast<int>(stride - weights.num_cols)};
}

int64_t RowBytes(const MatrixView& weights) {
  const TypedRows inputs = InputsFor(weights);
  return inputs.stride * SizeOf(inputs.dtype);
}

int SlabRows(const MatrixView& weights) {
  if (!IsQuantized(weights)) return 0;
  return static_cast<int>(std::min<int64_t>(
      weights.num_rows, RoundUp(DivideUp(kSlabBytes, RowBytes(weights)), 8 * kPairOutputs)));
}

}  // namespace

std::vector<std::byte> StackRows(std::span<const HostMatrix> parts, MatrixView& shape) {
  shape = {.num_cols = parts[0].num_cols, .dtype = parts[0].dtype};
  for (const HostMatrix& part : parts) {
    shape.num_rows += part.num_rows;
    if (part.dtype != shape.dtype) shape.dtype = DType::kF32;
  }
  const size_t size = SizeOf(shape.dtype);
  std::vector<std::byte> bytes(size * shape.num_rows * shape.num_cols);
  std::byte* next = bytes.data();
  for (const HostMatrix& part : parts) {
    const size_t count = size_t{1} * part.num_rows * part.num_cols;
    Convert(part.data, part.dtype, next, shape.dtype, count);
    if (part.transposed) {
      const std::vector<std::byte> columns(next, next + count * size);
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(next + i * size,
                    &columns[(i % part.num_cols * part.num_rows + i / part.num_cols) * size], size);
      }
    }
    next += count * size;
  }
  return bytes;
}

void MatMulRunner::Note(const MatrixView& weights) {
  max_input_bytes_ = std::max(max_input_bytes_, RowBytes(weights));
  max_slab_bytes_ = std::max(max_slab_bytes_, SlabRows(weights) * RowBytes(weights));
}

void MatMulRunner::Reserve(int num_rows) {
  inputs_.Fix(num_rows * max_input_bytes_);
  slab_.Fix(max_slab_bytes_);
}

TypedRows MatMulRunner::Inputs(int num_rows, const MatrixView& weights) {
  TypedRows inputs = InputsFor(weights);
  inputs.data = inputs_.Get(num_rows * RowBytes(weights));
  return inputs;
}

void MatMulRunner::Multiply(int num_rows, const Linear& linear, WriteMode mode, Rows out) {
  const MatrixView& weights = ViewOf(linear.weights);
  out = {out.data, num_rows, weights.num_rows, out.stride};
  if (out.num_rows == 0 || out.num_cols == 0) return;
  const TypedRows x = Inputs(num_rows, weights);
  if (IsQuantized(weights) && num_rows <= kMaxQuantizedRows) {
    return LaunchQuantizedProduct(x, weights, linear.bias, mode, out, stream_);
  }

  if (linear.bias != nullptr) LaunchBias(linear.bias, mode, out, stream_);
  const bool adds = linear.bias != nullptr || mode == WriteMode::kAdd;
  if (!IsQuantized(weights)) {
    const TypedRows rows{const_cast<std::byte*>(weights.data), x.dtype, weights.num_cols};
    return cublas_.Multiply(x, rows, weights.num_cols, adds, out);
  }
  const int slab_rows = SlabRows(weights);
  const TypedRows slab{slab_.Get(slab_rows * RowBytes(weights)), x.dtype, x.stride};
  for (int first = 0; first < weights.num_rows; first += slab_rows) {
    const int count = std::min(slab_rows, weights.num_rows - first);
    LaunchDequantize(weights, first, count, slab, stream_);
    cublas_.Multiply(x, slab, weights.num_cols, adds, out.Columns(first, count));
  }
}

}  // namespace kvrelay::cuda
