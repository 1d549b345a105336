// What the quantisers share: a panel of weights as floats, and the writing of its blocks.
// block_encoding.h describes panels, blocks and their layout.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/quantize.h"

namespace kvrelay {

inline constexpr int kInt4Offset = kPlainInt4.code_bias();

constexpr BlockEncoding EncodingOf(WeightFormat format) {
  return format == WeightFormat::kInt4 ? kPlainInt4 : kPlainInt8;
}

// With its scales.
constexpr int BlockBytes(WeightFormat format) { return EncodingOf(format).superblock_bytes(); }

// A value for each output of a panel. Loops run across the outputs, which are independent, so the
// compiler can vectorise them without changing the order of any sum.
using Lanes = std::array<float, kBlockOutputs>;
using BlockView = std::span<const Lanes, kBlockInputs>;

struct Panel {
  // Reads one panel of the stacked rows of `parts`, padded with zeros.
  Panel(std::span<const HostMatrix> parts, int index);

  BlockView block(int index) const {
    return BlockView(&inputs[index * kBlockInputs], kBlockInputs);
  }

  std::vector<Lanes> inputs;  // The weights of each input.
};

// Rounds to nearest even, within [low, high]. NaN becomes `low`.
inline float RoundWithin(float value, float low, float high) {
  constexpr float kRounder = 0x1.8p23F;
  value = value > low ? value : low;
  value = value < high ? value : high;
  return value + kRounder - kRounder;
}

inline float InverseOf(float value) { return std::abs(value) > 1e-30F ? 1 / value : 0; }

// Each output's weight of the largest magnitude, with its sign, or NaN if any is not finite.
Lanes ExtremesOf(BlockView block);

// Writes BlockBytes(format) bytes: `scales` in f16, and the nearest integer for each weight.
void WriteBlock(BlockView block, const Lanes& scales, WeightFormat format, std::byte* out);

}  // namespace kvrelay
