#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/quantize_panel.h"

namespace kvrelay {
namespace {

constexpr int kBlockScaleBytes = kPlainInt4.header_bytes();

// Where an integer lies among those of its block.
struct Place {
  int byte;
  int shift;
};

constexpr Place PlaceOf(WeightFormat format, int output, int input) {
  const int quad = input / kQuadInputs;
  const int within = output * kQuadInputs + input % kQuadInputs;
  if (format == WeightFormat::kInt8) return {quad * kQuadBytes + within, 0};
  return {quad / 2 * kQuadBytes + within, quad % 2 * 4};
}

// Sixteen levels are so few that the choice of scale matters. This maps the extreme weight to each
// of several levels near -8, fits a scale to the resulting integers by least squares, and keeps the
// best fit. Errors count in proportion to the weight's magnitude.
Lanes Int4Scales(BlockView block, const Lanes& extremes) {
  Lanes scales, best_fits{};
  for (int o = 0; o < kBlockOutputs; ++o) scales[o] = extremes[o] / -kInt4Offset;
  for (float level = 6.75F; level <= 8.75F; level += 0.25F) {
    Lanes factors, cross{}, squares{};
    for (int o = 0; o < kBlockOutputs; ++o) factors[o] = -level * InverseOf(extremes[o]);
    for (const Lanes& weights : block) {
      for (int o = 0; o < kBlockOutputs; ++o) {
        const float integer = RoundWithin(weights[o] * factors[o], -kInt4Offset, kInt4Offset - 1);
        const float weighed = integer * std::abs(weights[o]);
        cross[o] += weighed * weights[o];
        squares[o] += weighed * integer;
      }
    }
    for (int o = 0; o < kBlockOutputs; ++o) {
      const float scale = cross[o] * InverseOf(squares[o]);
      if (factors[o] == 0 || !(scale * cross[o] > best_fits[o])) continue;
      best_fits[o] = scale * cross[o];
      scales[o] = scale;
    }
  }
  return scales;
}

template <WeightFormat kFormat>
void WriteBlockAs(BlockView block, const Lanes& scales, std::byte* out) {
  constexpr bool kIsInt4 = kFormat == WeightFormat::kInt4;
  // The integers are chosen for the scales as they are stored.
  Lanes factors;
  Convert(scales.data(), DType::kF32, out, DType::kF16, kBlockOutputs);
  Convert(out, DType::kF16, factors.data(), DType::kF32, kBlockOutputs);
  for (float& factor : factors) factor = InverseOf(factor);

  std::array<uint8_t, BlockBytes(kFormat) - kBlockScaleBytes> bytes{};
  for (int input = 0; input < kBlockInputs; ++input) {
    std::array<int, kBlockOutputs> integers;
    for (int o = 0; o < kBlockOutputs; ++o) {
      const float value = block[input][o] * factors[o];
      integers[o] =
          static_cast<int>(kIsInt4 ? RoundWithin(value, -kInt4Offset, kInt4Offset - 1) + kInt4Offset
                                   : RoundWithin(value, -127, 127));
    }
    for (int o = 0; o < kBlockOutputs; ++o) {
      const Place place = PlaceOf(kFormat, o, input);
      bytes[place.byte] |= static_cast<uint8_t>(integers[o]) << place.shift;
    }
  }
  std::ranges::copy(std::as_bytes(std::span(bytes)), out + kBlockScaleBytes);
}

Lanes Int8Scales(Lanes extremes) {
  for (float& extreme : extremes) extreme = std::abs(extreme) / 127;
  return extremes;
}

// A row of the stack of `parts`.
void ReadSourceRow(std::span<const HostMatrix> parts, int64_t row, float* out) {
  const HostMatrix* part = parts.data();
  for (; row >= part->num_rows; ++part) row -= part->num_rows;
  const auto* data = static_cast<const std::byte*>(part->data);
  const int64_t size = SizeOf(part->dtype);
  if (!part->transposed) {
    return Convert(data + row * part->num_cols * size, part->dtype, out, DType::kF32,
                   part->num_cols);
  }
  for (int64_t col = 0; col < part->num_cols; ++col) {
    Convert(data + (col * part->num_rows + row) * size, part->dtype, out + col, DType::kF32, 1);
  }
}

}  // namespace

std::string_view NameOf(WeightFormat format) {
  constexpr std::string_view kNames[] = {"auto", "int8", "int4"};
  return kNames[static_cast<int>(format)];
}

QuantizedMatrix QuantizedShape(std::span<const HostMatrix> parts, WeightFormat format) {
  QuantizedMatrix shape{.encoding = EncodingOf(format), .num_cols = parts[0].num_cols};
  for (const HostMatrix& part : parts) shape.num_rows += part.num_rows;
  return shape;
}

Lanes ExtremesOf(BlockView block) {
  Lanes low{}, high{}, poison{};
  for (const Lanes& weights : block) {
    for (int o = 0; o < kBlockOutputs; ++o) {
      low[o] = std::min(low[o], weights[o]);
      high[o] = std::max(high[o], weights[o]);
      poison[o] += weights[o] * 0;
    }
  }
  for (int o = 0; o < kBlockOutputs; ++o) {
    high[o] = (-low[o] > high[o] ? low[o] : high[o]) + poison[o];
  }
  return high;
}

Panel::Panel(std::span<const HostMatrix> parts, int index) {
  const QuantizedMatrix shape = QuantizedShape(parts, WeightFormat::kInt8);
  inputs.resize(shape.num_blocks() * kBlockInputs);
  std::vector<float> row(shape.num_cols);
  for (int o = 0; o < std::min(kBlockOutputs, shape.num_rows - index * kBlockOutputs); ++o) {
    ReadSourceRow(parts, index * kBlockOutputs + o, row.data());
    for (int col = 0; col < shape.num_cols; ++col) inputs[col][o] = row[col];
  }
}

void WriteBlock(BlockView block, const Lanes& scales, WeightFormat format, std::byte* out) {
  (format == WeightFormat::kInt4 ? WriteBlockAs<WeightFormat::kInt4>
                                 : WriteBlockAs<WeightFormat::kInt8>)(block, scales, out);
}

void Quantize(std::span<const HostMatrix> parts, WeightFormat format, std::byte* out) {
  const QuantizedMatrix shape = QuantizedShape(parts, format);
  for (int index = 0; index < shape.num_panels(); ++index) {
    const Panel panel(parts, index);
    for (int b = 0; b < shape.num_blocks(); ++b, out += BlockBytes(format)) {
      const BlockView block = panel.block(b);
      const Lanes extremes = ExtremesOf(block);
      const bool is_int4 = format == WeightFormat::kInt4;
      WriteBlock(block, is_int4 ? Int4Scales(block, extremes) : Int8Scales(extremes), format, out);
    }
  }
}

}  // namespace kvrelay
