// The encodings of quantised weights. Each quantised format of a checkpoint is one choice of the
// few options here, so a format needs a reader and no kernels of its own.
//
// A *block* is 32 inputs of a *panel* of 16 outputs. Consecutive blocks of a panel form a
// *superblock*, which is a header and then each block's codes. A code stands for a *level*, and
//
//   weight = scale * (level - zero point) + min
//
// The header has these parts, each with an element for each of the 16 outputs:
//
//   scales    [16] of the ScaleType
//   offsets   [16] f16 mins, or [16] int8 zero points, if there are any
//   factors   [word][16] 32-bit words, if there are any
//
// Factors are small integers by which each *group* of inputs multiplies the header's scale, and its
// min if it has one. An output's words hold them from the lowest bit up: the first group's for the
// scale, then its own for the min, then those of the next group.
//
// A block's codes lie in one or two bit planes, as PlanesOf() says. A plane of w bits is
// [w][16 outputs][4] bytes. Four consecutive inputs are a *quad*, and share those four bytes with
// other quads: quad q lies in row q * w / 8, from bit q * w % 8 of each byte. Only FP8 is not
// multiplied in quads, and is [32 inputs][16 outputs].
//
// Everything here is constexpr, so that CUDA kernels can call it too.
#pragma once

#include <cstdint>

namespace kvrelay {

inline constexpr int kBlockInputs = 32;
inline constexpr int kBlockOutputs = 16;
inline constexpr int kQuadInputs = 4;
inline constexpr int kBlockQuads = kBlockInputs / kQuadInputs;
inline constexpr int kQuadBytes = kBlockOutputs * kQuadInputs;  // One row of a plane.
inline constexpr int kMaxSuperblockSize = 8;

enum class Codes : uint8_t {
  // Unsigned. Without offsets, the level is the code less half of its range.
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt8,  // Signed.
  kIq4,   // An index into llama.cpp's sixteen uneven levels.
  kFp4,   // E2M1. The level is twice its value, and so an integer.
  kFp8,   // E4M3, but not its NaN.
};

// kPowerOfTwo is a byte e that stands for 2^(e - 128).
enum class ScaleType : uint8_t { kF16, kBF16, kF32, kPowerOfTwo };

enum class Offsets : uint8_t { kNone, kMins, kZeroPoints };

struct Planes {
  int low_bits;
  int high_bits;

  constexpr int bits() const { return low_bits + high_bits; }
};

constexpr Planes PlanesOf(Codes codes) {
  if (codes == Codes::kInt8 || codes == Codes::kFp8) return {8, 0};
  if (codes == Codes::kInt2 || codes == Codes::kInt3) return {2, codes == Codes::kInt3};
  return {4, codes == Codes::kInt6 ? 2 : codes == Codes::kInt5};
}

// The bytes of one block's codes.
constexpr int CodeBytes(Codes codes) { return PlanesOf(codes).bits() * kQuadBytes; }

constexpr int GroupsPerBlock(Codes codes) {
  return codes == Codes::kInt2 || codes == Codes::kInt3 || codes == Codes::kInt6 ? 2 : 1;
}

constexpr int FactorBits(Codes codes) {
  if (codes == Codes::kInt2) return 4;
  return codes == Codes::kInt6 ? 8 : 6;
}

// WithBlockKind(), in cpu/simd/superblocks.h, lists the combinations that have kernels.
struct BlockEncoding {
  Codes codes = Codes::kInt8;
  ScaleType scale_type = ScaleType::kF16;
  Offsets offsets = Offsets::kNone;
  // Factors need the largest superblocks, no zero points, and codes of fewer than 8 bits.
  bool has_factors = false;
  int superblock_size = 1;  // In blocks. A panel's last superblock may have fewer.

  constexpr bool operator==(const BlockEncoding&) const = default;

  constexpr bool has_offsets() const { return offsets != Offsets::kNone; }

  // What a stored code exceeds its level by, and what a stored factor exceeds its value by.
  constexpr int code_bias() const {
    return has_offsets() || codes > Codes::kInt6 ? 0 : 1 << (PlanesOf(codes).bits() - 1);
  }
  constexpr int factor_bias() const { return has_offsets() ? 0 : 1 << (FactorBits(codes) - 1); }

  constexpr int factors_per_group() const { return has_factors ? 1 + has_offsets() : 0; }
  // Of one output in one superblock.
  constexpr int num_factors() const {
    return superblock_size * GroupsPerBlock(codes) * factors_per_group();
  }

  // The bytes of one output's scale and offset.
  constexpr int scale_bytes() const {
    if (scale_type == ScaleType::kPowerOfTwo) return 1;
    return scale_type == ScaleType::kF32 ? 4 : 2;
  }
  constexpr int offset_bytes() const { return offsets == Offsets::kMins ? 2 : has_offsets(); }

  // Where the parts of a header start, and where it ends.
  constexpr int offsets_start() const { return kBlockOutputs * scale_bytes(); }
  constexpr int factors_start() const { return offsets_start() + kBlockOutputs * offset_bytes(); }
  constexpr int header_bytes() const {
    return factors_start() + (num_factors() * FactorBits(codes) + 31) / 32 * kQuadBytes;
  }

  // Of a whole superblock.
  constexpr int superblock_bytes() const {
    return header_bytes() + superblock_size * CodeBytes(codes);
  }

  constexpr int64_t PanelBytes(int num_blocks) const {
    const int num_superblocks = (num_blocks + superblock_size - 1) / superblock_size;
    return int64_t{num_superblocks} * header_bytes() + int64_t{num_blocks} * CodeBytes(codes);
  }
};

// An f16 scale for each block. These are what --weights makes, and GGUF's Q8_0 and Q4_0.
inline constexpr BlockEncoding kPlainInt8 = {Codes::kInt8};
inline constexpr BlockEncoding kPlainInt4 = {Codes::kInt4};

// The level of a code of kIq4 or kFp4.
constexpr int TableLevel(Codes codes, uint32_t code) {
  // Signed bytes, from the lowest up. They are words because a GPU would keep an array in memory.
  constexpr uint64_t kIq4Low = 0xF6'EA'DD'CF'BF'AD'98'81;   // -127 -104 -83 -65 -49 -35 -22 -10
  constexpr uint64_t kIq4High = 0x71'59'45'35'26'19'0D'01;  // 1 13 25 38 53 69 89 113
  constexpr uint64_t kFp4Low = 0x0C'08'06'04'03'02'01'00;   // 0 1 2 3 4 6 8 12
  constexpr uint64_t kFp4High = 0xF4'F8'FA'FC'FD'FE'FF'00;  // The same, negated.
  const uint64_t low = codes == Codes::kIq4 ? kIq4Low : kFp4Low;
  const uint64_t high = codes == Codes::kIq4 ? kIq4High : kFp4High;
  return static_cast<int8_t>((code < 8 ? low : high) >> code % 8 * 8);
}

constexpr float Fp8Level(uint32_t code) {
  const uint32_t exponent = code >> 3 & 15, mantissa = code & 7;
  const uint32_t units = exponent == 0 ? 2 * mantissa : (8 + mantissa) << exponent;
  return static_cast<float>(units) * (code < 128 ? 0x1p-10F : -0x1p-10F);
}

// The bits of the float that a scale of kPowerOfTwo stands for. The least two are denormals.
constexpr uint32_t PowerOfTwoBits(uint32_t byte) {
  return byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23;
}

// The stored factor `index` of the output whose first word is `words`.
constexpr int StoredFactor(Codes codes, const uint32_t* words, int index) {
  const int bits = FactorBits(codes), word = index * bits / 32, shift = index * bits % 32;
  uint32_t value = words[word * kBlockOutputs] >> shift;
  if (shift + bits > 32) value |= words[(word + 1) * kBlockOutputs] << (32 - shift);
  return static_cast<int>(value & ((1U << bits) - 1));
}

}  // namespace kvrelay
