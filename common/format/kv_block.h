// Blocks of slots in host memory, laid out as KvStore::Gather() writes them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "kernels/kv_store.h"

namespace kvrelay {

// A block is four planes, one after another: keys, values, keys' scales and values' scales. A
// recurrent layer's block is one slot, with two planes: the convolution's inputs, and the matrices.
inline constexpr int kNumPlanes = 4;

// The bytes of one slot in each plane. Only int8 and fp8 have scales.
std::array<int64_t, kNumPlanes> PlaneBytes(const LayerShape& shape, DType dtype);

// A new block of `count` slots of `block`, from its slot `first` on. Both are of type `dtype`.
std::string SliceBlock(std::string_view block, const LayerShape& shape, DType dtype, int first,
                       int count);

// Writes the slots of `block` from `first` on to `target`. The block is of type `dtype`.
void ScatterPart(std::string_view block, DType dtype, int first, const KvSlots& target,
                 KvStore& store);

// The number of slots that make a block of at most 1 MiB, and at least one slot. Copying in such
// blocks keeps memory bounded. It is 1 for a layer without pages.
int SlotsPerChunk(const LayerShape& shape, DType dtype);

}  // namespace kvrelay
