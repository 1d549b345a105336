#include "kernels/cuda/cuda_matmul.h"

#include <cstring>

namespace kvrelay::cuda {
namespace {

// Beyond this many rows, quantised weights are widened a slab at a time, for the tensor cores.
constexpr int kMaxWeightOnlyRows = 16;
constexpr int kSlabRows = 4096;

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

void MatMulRunner::Run(Rows x, const MatrixView& weights, const float* bias, WriteMode mode,
                       Rows out) {
  out = {out.data, x.num_rows, weights.num_rows, out.stride};
  if (out.num_rows == 0 || out.num_cols == 0) return;
  const bool is_quantized = weights.format != WeightFormat::kAsStored;
  if (is_quantized && x.num_rows <= kMaxWeightOnlyRows) {
    return LaunchQuantizedProduct(x, weights, bias, mode, out, stream_);
  }

  const DType dtype = is_quantized ? DType::kBF16 : weights.dtype;
  const int64_t row_bytes = x.num_cols * SizeOf(dtype);
  stream_.Bind();
  narrow_x_.Reserve(x.num_rows * row_bytes);
  LaunchNarrow(x, dtype, narrow_x_.data(), stream_);
  if (bias != nullptr) LaunchBias(bias, mode, out, stream_);
  const bool adds = bias != nullptr || mode == WriteMode::kAdd;
  if (!is_quantized)
    return cublas_.Multiply(narrow_x_.data(), weights.data, dtype, x.num_cols, adds, out);

  slab_.Reserve(std::min(kSlabRows, weights.num_rows) * row_bytes);
  for (int first = 0; first < weights.num_rows; first += kSlabRows) {
    const int count = std::min(kSlabRows, weights.num_rows - first);
    LaunchDequantize(weights, first, count, slab_.data(), stream_);
    cublas_.Multiply(narrow_x_.data(), slab_.data(), dtype, x.num_cols, adds,
                     out.Columns(first, count));
  }
}

}  // namespace kvrelay::cuda
