// Block-wise quantised weights, in the one layout that every back end accepts and the disk holds.
//
// A block is 32 inputs of a panel of 16 outputs, and blocks are ordered [panel][block], padded with
// zeros. Each output of a block has an f16 scale, and a weight is that scale times an integer.
//
//   scales  [16] f16
//   int8    [8 quads][16 outputs][4 inputs], from -127 to 127
//   int4    [4][16 outputs][4 inputs], from -8 to 7, plus 8; byte row j holds quad 2j in its low
//           halves and quad 2j + 1 in its high halves
//
// A product with such weights rounds its inputs too: each block of 32 becomes a float scale, its
// largest magnitude over 127, times integers from -127 to 127.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/views.h"

namespace kvrelay {

enum class WeightFormat { kAsStored, kInt8, kInt4 };

// "auto", "int8" or "int4".
std::string_view NameOf(WeightFormat format);

// Changes whenever Quantize() would give other bytes.
inline constexpr int kQuantizerVersion = 1;

inline constexpr int kBlockInputs = 32;
inline constexpr int kBlockOutputs = 16;
inline constexpr int kQuadInputs = 4;
inline constexpr int kBlockScaleBytes = 2 * kBlockOutputs;
inline constexpr int kInt4Offset = 8;

constexpr int BlockBytes(WeightFormat format) {
  return kBlockScaleBytes + kBlockInputs * kBlockOutputs / (format == WeightFormat::kInt4 ? 2 : 1);
}

// The factor by which a block of inputs is multiplied before it is rounded to nearest even.
// `largest` is the block's largest magnitude.
constexpr float InputFactor(float largest) { return largest > 1e-30F ? 127 / largest : 0; }

// A non-owning view of weights [num_rows, num_cols] in host memory: a row for each output.
struct QuantizedMatrix {
  WeightFormat format = WeightFormat::kInt8;
  int num_rows = 0;
  int num_cols = 0;
  const std::byte* data = nullptr;

  int num_panels() const { return (num_rows + kBlockOutputs - 1) / kBlockOutputs; }
  int num_blocks() const { return (num_cols + kBlockInputs - 1) / kBlockInputs; }  // In one panel.
  int64_t panel_bytes() const { return int64_t{num_blocks()} * BlockBytes(format); }
  int64_t size_bytes() const { return num_panels() * panel_bytes(); }

  // Writes the weights of one output to out[0, num_cols), or adds them to it.
  void ReadRow(int row, bool add, float* out) const;
};

// The shape of the stacked rows of `parts`, without data.
QuantizedMatrix QuantizedShape(std::span<const HostMatrix> parts, WeightFormat format);

// Fills QuantizedShape(parts, format).size_bytes() bytes, the same on every machine. A weight that
// is not finite makes the scale of its block NaN.
void Quantize(std::span<const HostMatrix> parts, WeightFormat format, std::byte* out);

}  // namespace kvrelay
