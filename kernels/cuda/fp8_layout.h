// How a GPU holds FP8 weights, so that both cuBLASLt and our kernels can read the one copy.
//
// The codes lie row after row, padded with zeros to whole blocks and panels. The scales are f32 and
// lie apart: a *group* is a run of blocks with the same scales, and has a list of them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/quantized.h"

namespace kvrelay::cuda {

struct Fp8Scales {
  static constexpr int kOneGroup = 30;  // A block_shift that exceeds any row.

  const float* data = nullptr;
  uint32_t list_size = 0;
  int block_shift = 0;  // A group has 2 to the power of this many blocks.
  // If so, a list has one scale for each panel, twice over, instead of one for each output.
  bool is_by_panel = false;

  // Whether data[output] is the scale of that whole row.
  constexpr bool is_by_row() const { return block_shift == kOneGroup; }

  // The same lists, from the two scales of an even output and its neighbour on.
  constexpr Fp8Scales OfPair(int output) const {
    return {data + (is_by_panel ? output / kBlockOutputs * 2 : output), list_size, block_shift};
  }
  constexpr const float* OfBlock(uint32_t block) const {
    return data + (block >> block_shift) * list_size;
  }
};

// A matrix of Codes::kFp8 in that layout, in host memory.
struct HostFp8Matrix {
  explicit HostFp8Matrix(const QuantizedMatrix& weights);

  std::vector<std::byte> codes;
  std::vector<float> scales;
  Fp8Scales layout;  // Without its data.
};

}  // namespace kvrelay::cuda
