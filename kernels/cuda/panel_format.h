#pragma once

#include <cstdint>

#include "kernels/block_encoding.h"

namespace kvrelay::cuda {

// What a kernel needs to decode the panels of one matrix, worked out on the host. Masks take the
// place of most branches: the mask of a part that the encoding lacks is zero.
struct PanelFormat {
  static constexpr PanelFormat Of(const BlockEncoding& encoding, int num_blocks) {
    constexpr uint32_t kEachByte = 0x01010101;
    const Codes codes = encoding.codes;
    const auto [low_bits, high_bits] = PlanesOf(codes);
    PanelFormat format;
    format.panel_bytes = static_cast<uint32_t>(encoding.PanelBytes(num_blocks));
    format.header_bytes = encoding.header_bytes();
    format.code_bytes = CodeBytes(codes);
    format.superblock_bytes = encoding.superblock_bytes();
    format.reciprocal = (1U << 31) / encoding.superblock_size + 1;

    const uint32_t low_mask = kEachByte * ((1U << low_bits) - 1);
    const uint32_t high_mask = kEachByte * (((1U << high_bits) - 1) << low_bits);
    format.masks[0][0] = low_mask;
    format.masks[0][1] = high_mask;
    format.masks[1][0] = low_bits == 8 ? 0 : low_mask;
    format.masks[1][1] = low_bits == 8 ? low_mask : high_mask;
    format.flip = codes == Codes::kInt8 ? 128 * kEachByte : 0;
    format.has_table = codes == Codes::kIq4 || codes == Codes::kFp4;
    for (uint32_t code = 0; format.has_table && code < 16; ++code) {
      format.table[code / 4] |= static_cast<uint32_t>(TableLevel(codes, code) + 128)
                                << code % 4 * 8;
    }
    format.level_bias =
        static_cast<float>(format.flip != 0 || format.has_table ? 128 : encoding.code_bias());

    format.scale_mask = ~0U << (32 - 8 * encoding.scale_bytes());
    format.min_mask = encoding.offsets == Offsets::kMins ? ~0U : 0;
    format.zero_point_mask = encoding.offsets == Offsets::kZeroPoints ? ~0U : 0;
    format.factor_bits = FactorBits(codes);
    format.group_bits = encoding.factors_per_group() * FactorBits(codes);
    format.block_bits = format.group_bits * GroupsPerBlock(codes);
    format.factor_bias = encoding.factor_bias();
    return format;
  }

  uint32_t panel_bytes = 0;
  uint32_t header_bytes = 0;
  uint32_t code_bytes = 0;  // Of a block.
  uint32_t superblock_bytes = 0;
  uint32_t reciprocal = 0;  // Of the blocks in a superblock, times 2^31.

  // Eight codes of an output lie in two words: one of each plane or, with eight bits, of each quad.
  // These are the bits that a quad takes from each, once they have been moved into place.
  uint32_t masks[2][2] = {};  // [quad][word]
  // A code becomes an unsigned byte, which exceeds its level by level_bias, once these bits are
  // flipped or it has been looked up in this table.
  uint32_t flip = 0;
  bool has_table = false;
  uint32_t table[4] = {};
  float level_bias = 0;

  uint32_t scale_mask = 0;  // Of a scale at the top of a word.
  uint32_t min_mask = 0;
  uint32_t zero_point_mask = 0;
  // The bits of one factor, and of all that an output has for one group and for one block.
  uint32_t factor_bits = 0;
  uint32_t group_bits = 0;
  uint32_t block_bits = 0;
  int factor_bias = 0;
};

}  // namespace kvrelay::cuda
