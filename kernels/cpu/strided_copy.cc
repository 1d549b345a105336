#include "kernels/cpu/strided_copy.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kvrelay {
namespace {

constexpr int kPieceElements = 256;

template <int kSize>
void MoveElements(Strided<const std::byte> source, Strided<std::byte> target, int count) {
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) {
    std::memcpy(target.data + i * target.stride * kSize, source.data + i * source.stride * kSize,
                kSize);
  }
}

// Both sides have the same type.
void Move(Strided<const std::byte> source, Strided<std::byte> target, int count) {
  if (SizeOf(source.dtype) == 1) return MoveElements<1>(source, target, count);
  if (SizeOf(source.dtype) == 2) return MoveElements<2>(source, target, count);
  MoveElements<4>(source, target, count);
}

// The compiler's own vectors, which every target's baseline has.
using TileRow = uint16_t __attribute__((vector_size(2 * kTransposeTile)));
using Tile = std::array<TileRow, kTransposeTile>;

// Zips each row of the upper half with its match in the lower. Three of these transpose a tile.
[[gnu::always_inline]] inline Tile Zip(const Tile& rows) {
  Tile zipped;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    zipped[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
    zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
  }
  return zipped;
}

}  // namespace

void Transpose16Bit(const std::byte* source, int64_t source_row_bytes, int num_rows, int num_cols,
                    std::byte* target, int64_t target_row_bytes) {
  for (int64_t row = 0; row < num_rows; row += kTransposeTile) {
    for (int64_t col = 0; col < num_cols; col += kTransposeTile) {
      Tile tile;
#pragma GCC unroll 8
      for (int i = 0; i < kTransposeTile; ++i) {
        std::memcpy(&tile[i], source + (row + i) * source_row_bytes + 2 * col, sizeof(TileRow));
      }
      tile = Zip(Zip(Zip(tile)));
#pragma GCC unroll 8
      for (int i = 0; i < kTransposeTile; ++i) {
        std::memcpy(target + (col + i) * target_row_bytes + 2 * row, &tile[i], sizeof(TileRow));
      }
    }
  }
}

void CopyStrided(Strided<const std::byte> source, Strided<std::byte> target, int count) {
  if (source.stride == 1 && target.stride == 1) {
    return Convert(source.data, source.dtype, target.data, target.dtype, count);
  }
  if (source.dtype == target.dtype) return Move(source, target, count);

  std::byte gathered[kPieceElements * sizeof(float)];
  std::byte converted[kPieceElements * sizeof(float)];
  for (int done = 0; done < count; done += kPieceElements) {
    const int size = std::min(kPieceElements, count - done);
    const Strided<const std::byte> from = source.Skip(done);
    const Strided<std::byte> to = target.Skip(done);
    if (from.stride != 1) Move(from, {gathered, from.dtype}, size);
    Convert(from.stride != 1 ? gathered : from.data, from.dtype,
            to.stride != 1 ? converted : to.data, to.dtype, size);
    if (to.stride != 1) Move({converted, to.dtype}, to, size);
  }
}

}  // namespace kvrelay
