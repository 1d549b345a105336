#include "kernels/cpu/head_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace kvrelay {
namespace {

// Up to kSize consecutive elements of a head, in both forms.
struct Piece {
  static constexpr int kSize = 256;

  Strided<std::byte> AsFloats() { return {reinterpret_cast<std::byte*>(floats), DType::kF32}; }
  Strided<std::byte> AsIntegers() { return {reinterpret_cast<std::byte*>(integers), DType::kInt8}; }

  std::span<const float> Load(Strided<const std::byte> head, int first, int head_dim) {
    const int size = std::min(kSize, head_dim - first);
    CopyStrided(head.Skip(first), AsFloats(), size);
    return std::span(floats, size);
  }

  float floats[kSize];
  int8_t integers[kSize];
};

void QuantizeHead(Strided<const std::byte> source, const HeadView<std::byte>& target,
                  int head_dim) {
  Piece piece;
  std::span<const float> values;
  float scale = 0;
  for (int first = 0; first < head_dim; first += Piece::kSize) {
    values = piece.Load(source, first, head_dim);
    scale = KvScaleOf(values, scale);
  }
  std::memcpy(target.scale, &scale, sizeof(scale));
  for (int first = 0; first < head_dim; first += Piece::kSize) {
    if (head_dim > Piece::kSize) values = piece.Load(source, first, head_dim);
    QuantizeKv(values, scale, piece.integers);
    CopyStrided(piece.AsIntegers().AsConst(), target.elements.Skip(first),
                static_cast<int>(values.size()));
  }
}

void DequantizeHead(const HeadView<const std::byte>& source, Strided<std::byte> target,
                    int head_dim) {
  Piece piece;
  float scale = 0;
  std::memcpy(&scale, source.scale, sizeof(scale));
  for (int first = 0; first < head_dim; first += Piece::kSize) {
    const int size = std::min(Piece::kSize, head_dim - first);
    CopyStrided(source.elements.Skip(first), piece.AsIntegers(), size);
    DequantizeKv(std::span(piece.integers, size), scale, piece.floats);
    CopyStrided(piece.AsFloats().AsConst(), target.Skip(first), size);
  }
}

}  // namespace

void CopyHead(const HeadView<const std::byte>& source, const HeadView<std::byte>& target,
              int head_dim) {
  const bool from_int8 = source.elements.dtype == DType::kInt8;
  const bool to_int8 = target.elements.dtype == DType::kInt8;
  if (to_int8 && !from_int8) return QuantizeHead(source.elements, target, head_dim);
  if (from_int8 && !to_int8) return DequantizeHead(source, target.elements, head_dim);
  CopyStrided(source.elements, target.elements, head_dim);
  if (to_int8) std::memcpy(target.scale, source.scale, sizeof(float));
}

}  // namespace kvrelay
