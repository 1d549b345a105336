// One quantised linear module of a safetensors checkpoint, whichever scheme stored it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/weight_source.h"

namespace kvrelay {

// Integers of 4 or 8 bits [output][index], where the index is an input or a group. They
// are packed into little-endian words from the lowest bits up.
struct PackedIntegers {
  enum class Layout {
    kRows,               // [output][indices in a word]
    kRowsTransposed,     // [indices in a word][output], as GPTQ's weights
    kColumns,            // [outputs in a word][index], as compressed-tensors' zero points
    kColumnsTransposed,  // [index][outputs in a word], as GPTQ's zero points
    kAwq,                // The same, with the even outputs of each word before the odd ones.
  };

  std::string_view bytes;  // Empty if there are none.
  Layout layout = Layout::kRows;
  int bits = 8;
  int64_t row_bytes = 0;   // Of the outer dimension, as stored.
  bool is_signed = false;  // Whether they are two's complement, and not offset by half their range.
  bool is_less_one = false;  // Whether 1 was subtracted from each, by one subtraction for a word.

  // One of a module's zero points, plus half of their range. In kRows, those are signed bytes.
  int ZeroPoint(int64_t output, int64_t index) const;
};

// A scale for each `height` outputs and each `width` inputs.
struct ScaleGrid {
  std::string_view bytes;
  ScaleType type = ScaleType::kF16;
  int height = 1;
  int width = 0;
  // In elements.
  int64_t row_stride = 0;
  int64_t group_stride = 1;
};

// Its shapes have been checked, so every index lies within its bytes.
struct QuantizedModule {
  std::string scheme;  // Such as "awq".
  Codes codes = Codes::kInt4;
  int num_rows = 0;
  int num_cols = 0;
  PackedIntegers weights;
  ScaleGrid scales;
  PackedIntegers zero_points = {};
  // With act-order, each input's group as 32-bit integers. All groups but the last must be full.
  std::string_view groups = {};
  bool allows_fp8_inputs = false;  // See QuantizedMatrix.

  TensorInfo Info() const;
  std::vector<std::string_view> StoredBytes() const;
  QuantizedRows Open() const;
};

// The element `index` of 32-bit integers at any alignment.
uint32_t WordAt(std::string_view bytes, int64_t index);

}  // namespace kvrelay
