#include "kernels/cuda/cuda_matrix.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

namespace kvrelay::cuda {
namespace {

// The weights of `part`, row after row. They are put in `transposed` unless they are already
// stored that way.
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

}  // namespace

std::unique_ptr<Matrix> UploadMatrix(std::span<const HostMatrix> parts, const Stream& stream,
                                     Uploader& uploader) {
  MatrixView shape{.num_cols = parts[0].num_cols, .dtype = parts[0].dtype};
  for (const HostMatrix& part : parts) shape.num_rows += part.num_rows;
  Memory memory =
      Memory::OnDevice(int64_t{shape.num_rows} * shape.num_cols * SizeOf(shape.dtype), stream);
  std::byte* next = memory.data();
  std::vector<std::byte> transposed;
  for (const HostMatrix& part : parts) {
    const std::span<const std::byte> bytes = RowsOf(part, transposed);
    next = uploader.Send(bytes, next) + bytes.size();
  }
  return std::make_unique<CudaMatrix>(shape, std::move(memory));
}

std::unique_ptr<Matrix> UploadMatrix(const QuantizedMatrix& weights, const Stream& stream,
                                     Uploader& uploader) {
  MatrixView shape{.num_rows = weights.num_rows,
                   .num_cols = weights.num_cols,
                   .is_quantized = true,
                   .allows_fp8_inputs = weights.allows_fp8_inputs,
                   .encoding = weights.encoding,
                   .format = PanelFormat::Of(weights.encoding, weights.num_blocks())};
  std::span<const std::byte> codes(weights.data, weights.size_bytes()), scales;
  const std::span<const std::byte> order = std::as_bytes(weights.input_order);
  std::optional<HostFp8Matrix> fp8;
  if (shape.is_fp8()) {
    codes = fp8.emplace(weights).codes;
    scales = std::as_bytes(std::span(fp8->scales));
    shape.fp8_scales = fp8->layout;
  }

  Memory memory =
      Memory::OnDevice(std::ssize(codes) + std::ssize(scales) + std::ssize(order), stream);
  std::byte* next = memory.data();
  const auto append = [&](std::span<const std::byte> bytes) -> const void* {
    next = uploader.Send(bytes, next) + bytes.size();
    return bytes.empty() ? nullptr : next - bytes.size();
  };
  append(codes);
  shape.fp8_scales.data = static_cast<const float*>(append(scales));
  shape.input_order = static_cast<const int32_t*>(append(order));
  return std::make_unique<CudaMatrix>(shape, std::move(memory));
}

}  // namespace kvrelay::cuda
