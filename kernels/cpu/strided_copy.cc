#include "kernels/cpu/strided_copy.h"

#include <algorithm>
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

}  // namespace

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
