#include "kernels/quantized.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/dtype.h"

namespace kvrelay {
namespace {

float HalfValue(uint32_t bits) {
  float value = 0;
  Convert(&bits, DType::kF16, &value, DType::kF32, 1);
  return value;
}

float ScaleValue(ScaleType type, uint32_t bits) {
  if (type == ScaleType::kF16) return HalfValue(bits);
  if (type == ScaleType::kBF16) bits <<= 16;
  return std::bit_cast<float>(type == ScaleType::kPowerOfTwo ? PowerOfTwoBits(bits) : bits);
}

// One output's element of a part of a header.
uint32_t ReadElement(const std::byte* part, int output, int size_bytes) {
  uint32_t bits = 0;
  std::memcpy(&bits, part + output * size_bytes, size_bytes);
  return bits;
}

// A group's weights are scale * (level - zero_point) + min.
struct GroupScale {
  float scale = 0;
  float zero_point = 0;
  float min = 0;
};

GroupScale ReadGroupScale(const BlockEncoding& encoding, const std::byte* header, int output,
                          int group) {
  GroupScale result{
      ScaleValue(encoding.scale_type, ReadElement(header, output, encoding.scale_bytes()))};
  const uint32_t offset =
      ReadElement(header + encoding.offsets_start(), output, encoding.offset_bytes());
  if (encoding.offsets == Offsets::kMins) result.min = HalfValue(offset);
  if (encoding.offsets == Offsets::kZeroPoints) result.zero_point = static_cast<int8_t>(offset);
  if (!encoding.has_factors) return result;
  const auto* words = reinterpret_cast<const uint32_t*>(header + encoding.factors_start()) + output;
  const auto factor = [&](int index) {
    return static_cast<float>(StoredFactor(encoding.codes, words, index) - encoding.factor_bias());
  };
  result.scale *= factor(group * encoding.factors_per_group());
  if (encoding.has_offsets()) result.min *= factor(2 * group + 1);
  return result;
}

uint32_t ReadPlane(const std::byte* plane, int bits, int output, int input) {
  const int first_bit = input / kQuadInputs * bits;
  const std::byte byte =
      plane[first_bit / 8 * kQuadBytes + output * kQuadInputs + input % kQuadInputs];
  return std::to_integer<uint32_t>(byte) >> first_bit % 8 & ((1U << bits) - 1);
}

float ReadLevel(const BlockEncoding& encoding, const std::byte* block, int output, int input) {
  const Codes codes = encoding.codes;
  if (codes == Codes::kFp8) {
    return Fp8Level(std::to_integer<uint32_t>(block[input * kBlockOutputs + output]));
  }
  const auto [low_bits, high_bits] = PlanesOf(codes);
  uint32_t code = ReadPlane(block, low_bits, output, input);
  if (high_bits > 0) {
    code |= ReadPlane(block + low_bits * kQuadBytes, high_bits, output, input) << low_bits;
  }
  if (codes == Codes::kIq4 || codes == Codes::kFp4) {
    return static_cast<float>(TableLevel(codes, code));
  }
  return static_cast<float>(static_cast<int8_t>(code) - encoding.code_bias());
}

// Writes kBits of each of a block's codes, from `first_bit` up, to one output's column of a plane.
template <int kBits>
void PackPlane(const uint8_t* codes, int first_bit, std::byte* column) {
  constexpr uint32_t kMask = 0x01010101 * ((1U << kBits) - 1);
  uint32_t rows[kBits] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    uint32_t word = 0;
    std::memcpy(&word, codes + quad * kQuadInputs, sizeof word);
    rows[quad * kBits / 8] |= (word >> first_bit & kMask) << quad * kBits % 8;
  }
  for (int row = 0; row < kBits; ++row) {
    std::memcpy(column + row * kQuadBytes, &rows[row], sizeof rows[row]);
  }
}

void PackCodes(Codes kind, const uint8_t* codes, std::byte* block, int output) {
  if (kind == Codes::kFp8) {
    for (int k = 0; k < kBlockInputs; ++k) block[k * kBlockOutputs + output] = std::byte{codes[k]};
    return;
  }
  const auto [low_bits, high_bits] = PlanesOf(kind);
  std::byte* const low = block + output * kQuadInputs;
  if (low_bits == 2) PackPlane<2>(codes, 0, low);
  if (low_bits == 4) PackPlane<4>(codes, 0, low);
  if (low_bits == 8) PackPlane<8>(codes, 0, low);
  if (high_bits == 1) PackPlane<1>(codes, low_bits, low + low_bits * kQuadBytes);
  if (high_bits == 2) PackPlane<2>(codes, low_bits, low + low_bits * kQuadBytes);
}

void PackFactors(std::span<const uint8_t> factors, int bits, std::byte* column) {
  uint64_t pending = 0;
  int num_pending = 0;
  for (const uint8_t factor : factors) {
    pending |= uint64_t{factor} << num_pending;
    num_pending += bits;
    if (num_pending < 32) continue;
    std::memcpy(column, &pending, sizeof(uint32_t));
    column += kQuadBytes;
    pending >>= 32;
    num_pending -= 32;
  }
  if (num_pending > 0) std::memcpy(column, &pending, sizeof(uint32_t));
}

}  // namespace

void QuantizedMatrix::ReadRow(int row, bool add, float* out) const {
  const int output = row % kBlockOutputs;
  const int group_size = kBlockInputs / GroupsPerBlock(encoding.codes);
  const int width = encoding.superblock_size * kBlockInputs;
  const std::byte* const panel = data + row / kBlockOutputs * panel_bytes();
  for (int first = 0; first < num_cols; first += group_size) {
    const std::byte* const header = panel + int64_t{first / width} * encoding.superblock_bytes();
    const std::byte* const block =
        header + encoding.header_bytes() + first % width / kBlockInputs * CodeBytes(encoding.codes);
    const GroupScale group = ReadGroupScale(encoding, header, output, first % width / group_size);
    for (int col = first; col < std::min(num_cols, first + group_size); ++col) {
      const float level = ReadLevel(encoding, block, output, col % kBlockInputs);
      float& target = out[InputOf(col)];
      target = (add ? target : 0) + (group.scale * (level - group.zero_point) + group.min);
    }
  }
}

QuantizedRow::QuantizedRow(const BlockEncoding& encoding, int num_cols)
    : encoding(encoding),
      num_cols(num_cols),
      scales((num_cols - 1) / (encoding.superblock_size * kBlockInputs) + 1),
      offsets(scales.size()),
      factors(scales.size() * encoding.num_factors()),
      codes(scales.size() * encoding.superblock_size * kBlockInputs) {}

bool QuantizedRow::IsFinite() const {
  // In each type, what is not finite has all the bits of the exponent set.
  constexpr uint32_t kExponents[] = {0x7C00, 0x7F80, 0x7F800000, 0xFF};  // By ScaleType.
  const auto has_none_with = [](const auto& values, uint32_t bits) {
    return std::ranges::count_if(values, [bits](auto value) { return (value & bits) == bits; }) ==
           0;
  };
  return has_none_with(scales, kExponents[static_cast<int>(encoding.scale_type)]) &&
         (encoding.offsets != Offsets::kMins || has_none_with(offsets, kExponents[0])) &&
         (encoding.codes != Codes::kFp8 || has_none_with(codes, 0x7F));
}

void QuantizedRow::PackInto(std::byte* matrix, int row) const {
  const int output = row % kBlockOutputs, num_blocks = (num_cols - 1) / kBlockInputs + 1;
  const int scale_bytes = encoding.scale_bytes(), offset_bytes = encoding.offset_bytes();
  const int num_factors = encoding.num_factors(), header_bytes = encoding.header_bytes();
  std::byte* next = matrix + row / kBlockOutputs * encoding.PanelBytes(num_blocks);
  for (int index = 0, block = 0; block < num_blocks; ++index) {
    std::memcpy(next + output * scale_bytes, &scales[index], scale_bytes);
    std::memcpy(next + encoding.offsets_start() + output * offset_bytes, &offsets[index],
                offset_bytes);
    PackFactors(std::span(factors).subspan(size_t{1} * index * num_factors, num_factors),
                FactorBits(encoding.codes),
                next + encoding.factors_start() + output * sizeof(uint32_t));
    next += header_bytes;
    for (const int end = std::min(num_blocks, block + encoding.superblock_size); block < end;
         ++block, next += CodeBytes(encoding.codes)) {
      PackCodes(encoding.codes, &codes[size_t{1} * block * kBlockInputs], next, output);
    }
  }
}

}  // namespace kvrelay
