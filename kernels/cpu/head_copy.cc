#include "kernels/cpu/head_copy.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace kvrelay {
namespace {

// Up to kSize consecutive elements of a head, on their way from one type to another through f32.
class Piece {
 public:
  static constexpr int kSize = 256;

  std::span<const float> Load(const HeadView<const std::byte>& head, int first, int head_dim) {
    const DType dtype = head.elements.dtype;
    size_ = std::min(kSize, head_dim - first);
    CopyStrided(head.elements.Skip(first), BufferFor(dtype), size_);
    if (HasScales(dtype)) {
      float scale = 0;
      std::memcpy(&scale, head.scale, sizeof(scale));
      DequantizeKv(std::span(codes_, size_), scale, dtype, floats_);
    }
    return std::span(floats_, size_);
  }

  // Writes what was last loaded. Only a type with scales uses `scale`.
  void Store(Strided<std::byte> target, float scale) {
    if (HasScales(target.dtype)) QuantizeKv(std::span(floats_, size_), scale, target.dtype, codes_);
    CopyStrided(BufferFor(target.dtype).AsConst(), target, size_);
  }

 private:
  Strided<std::byte> BufferFor(DType dtype) {
    if (HasScales(dtype)) return {codes_, dtype};
    return {reinterpret_cast<std::byte*>(floats_), DType::kF32};
  }

  float floats_[kSize];
  std::byte codes_[kSize];
  int size_ = 0;
};

}  // namespace

void CopyHead(const HeadView<const std::byte>& source, const HeadView<std::byte>& target,
              int head_dim) {
  const DType from = source.elements.dtype, to = target.elements.dtype;
  if (from == to || (!HasScales(from) && !HasScales(to))) {
    CopyStrided(source.elements, target.elements, head_dim);
    if (HasScales(to)) std::memcpy(target.scale, source.scale, sizeof(float));
    return;
  }
  Piece piece;
  float scale = 0;
  if (HasScales(to)) {
    for (int first = 0; first < head_dim; first += Piece::kSize) {
      scale = KvScaleOf(piece.Load(source, first, head_dim), to, scale);
    }
    std::memcpy(target.scale, &scale, sizeof(scale));
  }
  const bool is_loaded = HasScales(to) && head_dim <= Piece::kSize;
  for (int first = 0; first < head_dim; first += Piece::kSize) {
    if (!is_loaded) piece.Load(source, first, head_dim);
    piece.Store(target.elements.Skip(first), scale);
  }
}

}  // namespace kvrelay
