// Quantises float weights without calibration, for --weights.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "kernels/quantized.h"
#include "kernels/tensor.h"

namespace kvrelay {

enum class WeightFormat { kAsStored, kInt8, kInt4 };

// "auto", "int8" or "int4".
std::string_view NameOf(WeightFormat format);

// Changes whenever Quantize() would give other bytes.
inline constexpr int kQuantizerVersion = 1;

// The shape of the stacked rows of `parts`, without data, in kPlainInt8 or kPlainInt4.
QuantizedMatrix QuantizedShape(std::span<const HostMatrix> parts, WeightFormat format);

// Fills QuantizedShape(parts, format).size_bytes() bytes, the same on every machine. A weight that
// is not finite makes the scale of its block NaN.
void Quantize(std::span<const HostMatrix> parts, WeightFormat format, std::byte* out);

}  // namespace kvrelay
