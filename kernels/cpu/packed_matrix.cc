#include "kernels/cpu/packed_matrix.h"

#include <algorithm>

#include "kernels/cpu/kernel_table.h"

namespace kvrelay {
namespace {

constexpr int64_t kSlabBytes = int64_t{64} << 20;

// Columns moved at a time: few enough that their part of a panel stays in the first-level cache.
constexpr int kPieceCols = 128;

// A row of the stack of `parts`.
Strided<const std::byte> SourceRow(std::span<const HostMatrix> parts, int64_t row) {
  const HostMatrix* part = parts.data();
  for (; row >= part->num_rows; ++part) row -= part->num_rows;
  const int64_t first = part->transposed ? row : row * part->num_cols;
  return {static_cast<const std::byte*>(part->data) + first * SizeOf(part->dtype), part->dtype,
          part->transposed ? part->num_rows : 1};
}

}  // namespace

std::shared_ptr<std::byte> WeightArena::Allocate(int64_t size_bytes) {
  std::shared_ptr<MappedMemory> slab = slab_.lock();
  if (slab == nullptr || used_bytes_ + size_bytes > slab->size_bytes()) {
    slab =
        std::make_shared<MappedMemory>(std::max(size_bytes, kSlabBytes), MappedMemory::Use::kDense);
    slab_ = slab;
    used_bytes_ = 0;
  }
  std::byte* data = slab->data() + used_bytes_;
  used_bytes_ += (size_bytes + kCacheLineBytes - 1) / kCacheLineBytes * kCacheLineBytes;
  return {slab, data};
}

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, int num_lanes, WeightArena& arena,
                           ThreadPool& pool)
    : panel_width_(2 * num_lanes), num_cols_(parts[0].num_cols), dtype_(parts[0].dtype) {
  for (const HostMatrix& part : parts) {
    num_rows_ += part.num_rows;
    if (part.dtype != dtype_) dtype_ = DType::kF32;
  }
  data_ = arena.Allocate(size_bytes());
  pool.ForEach(num_panels(), panel_bytes(), [&](int panel) { PackPanel(parts, panel); });
}

int PackedMatrix::depth() const { return RoundUp(num_cols_, kDepthStep); }

Strided<std::byte> PackedMatrix::Row(int row) const {
  const int num_lanes = panel_width_ / 2;
  int place = row % panel_width_;
  if (dtype_ == DType::kBF16) place = place % num_lanes * 2 + place / num_lanes;
  return {data_.get() + row / panel_width_ * panel_bytes() + place * SizeOf(dtype_), dtype_,
          panel_width_};
}

void PackedMatrix::PackPanel(std::span<const HostMatrix> parts, int panel) {
  const int end_row = std::min(num_rows_, (panel + 1) * panel_width_);
  for (int col = 0; col < num_cols_; col += kPieceCols) {
    const int count = std::min(kPieceCols, num_cols_ - col);
    for (int row = panel * panel_width_; row < end_row; ++row) {
      CopyStrided(SourceRow(parts, row).Skip(col), Row(row).Skip(col), count);
    }
  }
}

void PackedMatrix::ReadRow(int row, WriteMode mode, float* out) const {
  const Strided<const std::byte> source = Row(row).AsConst();
  float piece[kPieceCols];
  for (int col = 0; col < num_cols_; col += kPieceCols) {
    const int count = std::min(kPieceCols, num_cols_ - col);
    CopyStrided(source.Skip(col), {reinterpret_cast<std::byte*>(piece), DType::kF32}, count);
    for (int i = 0; i < count; ++i) {
      out[col + i] = mode == WriteMode::kAdd ? out[col + i] + piece[i] : piece[i];
    }
  }
}

PackedQuantized::PackedQuantized(const QuantizedMatrix& weights, WeightArena& arena)
    : data_(arena.Allocate(weights.size_bytes())), view_(weights) {
  std::copy_n(weights.data, weights.size_bytes(), data_.get());
  view_.data = data_.get();
}

}  // namespace kvrelay
