// Quantised weights of random bits, for checking and timing the kernels of every encoding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/quantized.h"

namespace kvrelay {

struct NamedEncoding {
  std::string_view name;
  BlockEncoding encoding;
};

// Between them, these take every path through the kernels that kPlainInt8 and kPlainInt4 do not.
inline constexpr NamedEncoding kExampleEncodings[] = {
    {"q2_k", {Codes::kInt2, ScaleType::kF16, Offsets::kMins, true, kMaxSuperblockSize}},
    {"q3_k", {Codes::kInt3, ScaleType::kF16, Offsets::kNone, true, kMaxSuperblockSize}},
    {"q4_k", {Codes::kInt4, ScaleType::kF16, Offsets::kMins, true, kMaxSuperblockSize}},
    {"q5_0", {Codes::kInt5}},
    {"q5_1", {Codes::kInt5, ScaleType::kF16, Offsets::kMins}},
    {"q6_k", {Codes::kInt6, ScaleType::kF16, Offsets::kNone, true, kMaxSuperblockSize}},
    {"iq4_xs", {Codes::kIq4, ScaleType::kF16, Offsets::kNone, true, kMaxSuperblockSize}},
    {"mxfp4", {Codes::kFp4, ScaleType::kPowerOfTwo}},
    {"int4_groups", {Codes::kInt4, ScaleType::kF16, Offsets::kNone, false, 4}},
    {"int8_rows", {Codes::kInt8, ScaleType::kBF16, Offsets::kNone, false, kMaxSuperblockSize}},
    {"int4_zero_points", {Codes::kInt4, ScaleType::kBF16, Offsets::kZeroPoints, false, 4}},
    {"int8_zero_points", {Codes::kInt8, ScaleType::kF32, Offsets::kZeroPoints, false, 2}},
    {"fp8", {Codes::kFp8, ScaleType::kF32, Offsets::kNone, false, 4}},
};

// The weights are below 1 in magnitude, and the same on every machine.
class NoiseWeights {
 public:
  NoiseWeights(const BlockEncoding& encoding, int num_rows, int num_cols,
               bool shuffles_inputs = false);
  NoiseWeights(NoiseWeights&&) = delete;

  const QuantizedMatrix& view() const { return view_; }

 private:
  QuantizedMatrix view_;
  std::vector<std::byte> bytes_;
  std::vector<int32_t> input_order_;
};

}  // namespace kvrelay
