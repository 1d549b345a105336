// Quantised weights, in the one layout that every back end accepts: panel after panel, each as
// block_encoding.h describes, and padded with zeros.
//
// On the CPU, a product with such weights rounds its inputs too: each block of 32 becomes a float
// scale, its largest magnitude over 127, times integers from -127 to 127.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/block_encoding.h"

namespace kvrelay {

// The factor by which a block of inputs is multiplied before it is rounded to nearest even.
// `largest` is the block's largest magnitude.
constexpr float InputFactor(float largest) { return largest > 1e-30F ? 127 / largest : 0; }

// A non-owning view of weights [num_rows, num_cols] in host memory: a row for each output.
struct QuantizedMatrix {
  BlockEncoding encoding;
  int num_rows = 0;
  int num_cols = 0;
  const std::byte* data = nullptr;  // Aligned to four bytes.
  // Unless empty, the stored column k is that of the input input_order[k]. A block of inputs is
  // then one in the stored order too.
  std::span<const int32_t> input_order = {};
  // Whether a product may round its inputs to E4M3, as the checkpoint's makers did. For FP8 only.
  bool allows_fp8_inputs = false;

  int num_panels() const { return (num_rows + kBlockOutputs - 1) / kBlockOutputs; }
  int num_blocks() const { return (num_cols + kBlockInputs - 1) / kBlockInputs; }  // In one panel.
  int64_t panel_bytes() const { return encoding.PanelBytes(num_blocks()); }
  int64_t size_bytes() const { return num_panels() * panel_bytes(); }

  int InputOf(int col) const { return input_order.empty() ? col : input_order[col]; }

  // Writes the weights of one output to out[0, num_cols), by input, or adds them to it.
  void ReadRow(int row, bool add, float* out) const;
};

// One output's weights, in the stored order and with nothing packed together. The reader of a
// checkpoint format fills this in. All values are the bits that the encoding stores.
struct QuantizedRow {
  // Zeros, for whole superblocks.
  QuantizedRow(const BlockEncoding& encoding, int num_cols);

  // Whether no scale, min or code is an infinity or a NaN.
  bool IsFinite() const;

  // Writes this as a row of the matrix of its encoding and width that starts at `matrix`.
  void PackInto(std::byte* matrix, int row) const;

  const BlockEncoding encoding;
  const int num_cols;
  std::vector<uint32_t> scales;   // [superblock]
  std::vector<uint16_t> offsets;  // [superblock]
  std::vector<uint8_t> factors;   // [superblock][encoding.num_factors()]
  std::vector<uint8_t> codes;     // [column]
};

}  // namespace kvrelay
