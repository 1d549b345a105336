#include "kernels/cuda/fp8_layout.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "kernels/dtype.h"

namespace kvrelay::cuda {
namespace {

const std::byte* HeaderOf(const QuantizedMatrix& weights, int panel, int block) {
  const BlockEncoding& encoding = weights.encoding;
  return weights.data + panel * weights.panel_bytes() +
         int64_t{block / encoding.superblock_size} * encoding.superblock_bytes();
}

std::vector<std::byte> CodesByRow(const QuantizedMatrix& weights) {
  const BlockEncoding& encoding = weights.encoding;
  const int64_t row_bytes = int64_t{weights.num_blocks()} * kBlockInputs;
  std::vector<std::byte> rows(row_bytes * weights.num_panels() * kBlockOutputs);
  for (int panel = 0; panel < weights.num_panels(); ++panel) {
    for (int block = 0; block < weights.num_blocks(); ++block) {
      const std::byte* const from = HeaderOf(weights, panel, block) + encoding.header_bytes() +
                                    block % encoding.superblock_size * CodeBytes(Codes::kFp8);
      std::byte* const to = &rows[row_bytes * panel * kBlockOutputs + block * kBlockInputs];
      for (int output = 0; output < kBlockOutputs; ++output) {
        for (int input = 0; input < kBlockInputs; ++input) {
          to[output * row_bytes + input] = from[input * kBlockOutputs + output];
        }
      }
    }
  }
  return rows;
}

// [group][output], with the padding of the last panel.
std::vector<float> ScalesByGroup(const QuantizedMatrix& weights, int group_blocks) {
  const ScaleType type = weights.encoding.scale_type;
  const DType dtype = type == ScaleType::kF16    ? DType::kF16
                      : type == ScaleType::kBF16 ? DType::kBF16
                                                 : DType::kF32;
  std::vector<float> scales;
  for (int block = 0; block < weights.num_blocks(); block += group_blocks) {
    for (int panel = 0; panel < weights.num_panels(); ++panel) {
      scales.resize(scales.size() + kBlockOutputs);
      Convert(HeaderOf(weights, panel, block), dtype, &scales[scales.size() - kBlockOutputs],
              DType::kF32, kBlockOutputs);
    }
  }
  return scales;
}

}  // namespace

HostFp8Matrix::HostFp8Matrix(const QuantizedMatrix& weights) : codes(CodesByRow(weights)) {
  const BlockEncoding& encoding = weights.encoding;
  if (encoding.has_offsets() || encoding.scale_type == ScaleType::kPowerOfTwo) {
    throw std::logic_error("FP8 weights must have float scales and no offsets");
  }
  layout.block_shift = std::countr_zero(static_cast<unsigned>(encoding.superblock_size));
  layout.list_size = weights.num_panels() * kBlockOutputs;
  scales = ScalesByGroup(weights, 1 << layout.block_shift);

  // The encoding repeats a scale that spans more than a superblock, such as a tensor's or a row's.
  if (std::equal(scales.begin() + layout.list_size, scales.end(), scales.begin())) {
    layout.block_shift = Fp8Scales::kOneGroup;
    scales.resize(layout.list_size);
    return;
  }
  // It also repeats the scale of a square block for each output.
  std::vector<float> by_panel;
  for (size_t i = 0; i < scales.size(); ++i) {
    const bool is_padding = i % layout.list_size >= static_cast<size_t>(weights.num_rows);
    if (i % kBlockOutputs == 0) by_panel.insert(by_panel.end(), 2, scales[i]);
    if (!is_padding && scales[i] != by_panel.back()) return;
  }
  layout.is_by_panel = true;
  layout.list_size = 2 * weights.num_panels();
  scales = std::move(by_panel);
}

}  // namespace kvrelay::cuda
