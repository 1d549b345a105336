#include "kernels/reference/noise_weights.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "kernels/dtype.h"

namespace kvrelay {
namespace {

// Sets the size of the weights.
constexpr int kExponent = -2;

// Levels and factors are below 2 to the power of these.
int LevelBits(Codes codes) {
  if (codes == Codes::kFp8) return 9;
  return codes == Codes::kIq4 ? 7 : PlanesOf(codes).bits();
}
int FactorBitsOf(const BlockEncoding& encoding) {
  return encoding.has_factors ? FactorBits(encoding.codes) : 0;
}

// A number from 2^exponent to twice that, of either sign unless it is a power of two.
uint32_t NoiseScale(ScaleType type, int exponent, uint32_t noise) {
  if (type == ScaleType::kPowerOfTwo) return 128 + exponent + noise % 2;
  const float mantissa = 1 + static_cast<float>(noise / 2 % 1000) / 1000;
  const float value = std::ldexp(noise % 2 == 0 ? mantissa : -mantissa, exponent);
  if (type == ScaleType::kF32) return std::bit_cast<uint32_t>(value);
  uint16_t bits = 0;
  Convert(&value, DType::kF32, &bits, type == ScaleType::kF16 ? DType::kF16 : DType::kBF16, 1);
  return bits;
}

void FillWithNoise(QuantizedRow& row, std::minstd_rand& random) {
  const BlockEncoding& encoding = row.encoding;
  const auto bits = [&](int count) { return random() >> 8 & ((1U << count) - 1); };
  const int code_bits = PlanesOf(encoding.codes).bits(), factor_bits = FactorBitsOf(encoding);
  for (uint32_t& scale : row.scales) {
    scale = NoiseScale(encoding.scale_type, kExponent - LevelBits(encoding.codes) - factor_bits,
                       bits(16));
  }
  for (uint16_t& offset : row.offsets) {
    offset = encoding.offsets == Offsets::kMins
                 ? NoiseScale(ScaleType::kF16, kExponent - 1 - factor_bits, bits(16))
                 : bits(code_bits);
  }
  for (uint8_t& factor : row.factors) factor = bits(factor_bits);
  for (uint8_t& code : row.codes) {
    code = bits(code_bits);
    if (encoding.codes == Codes::kFp8 && code % 128 == 127) --code;  // It would be a NaN.
  }
}

}  // namespace

NoiseWeights::NoiseWeights(const BlockEncoding& encoding, int num_rows, int num_cols,
                           bool shuffles_inputs)
    : view_{encoding, num_rows, num_cols},
      bytes_(view_.size_bytes()),
      input_order_(shuffles_inputs ? num_cols : 0) {
  std::minstd_rand random(num_rows + num_cols);
  QuantizedRow row(encoding, num_cols);
  for (int index = 0; index < num_rows; ++index) {
    FillWithNoise(row, random);
    row.PackInto(bytes_.data(), index);
  }
  std::iota(input_order_.begin(), input_order_.end(), 0);
  for (size_t k = 1; k < input_order_.size(); ++k) {
    std::swap(input_order_[k], input_order_[random() % (k + 1)]);
  }
  view_.data = bytes_.data();
  view_.input_order = input_order_;
}

}  // namespace kvrelay
