#pragma once

#include <cstddef>

#include "kernels/cpu/strided_copy.h"

namespace kvrelay {

// The key or the value of one head of one token.
template <class Byte>
struct HeadView {
  Strided<Byte> elements;
  Byte* scale;  // a float at any alignment; used only if the elements are int8 or fp8

  HeadView<const Byte> AsConst() const { return {elements.AsConst(), scale}; }
};

// Converts between any two types, as KvStore describes. Allocates nothing.
void CopyHead(const HeadView<const std::byte>& source, const HeadView<std::byte>& target,
              int head_dim);

}  // namespace kvrelay
