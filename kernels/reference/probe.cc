#include "kernels/reference/probe.h"

#include <utility>

#include "kernels/reference/noise_weights.h"

namespace kvrelay {

std::vector<float> Probe::Noise(int count) {
  std::vector<float> values(count);
  for (float& value : values) {
    noise_state_ = noise_state_ * 1664525 + 1013904223;
    value = static_cast<float>(noise_state_ >> 8) * 0x1p-23F - 1;
  }
  return values;
}

Rows Probe::NoiseRows(int num_rows, int num_cols, DType dtype) {
  const int count = num_rows * num_cols;
  std::vector<float> values = Noise(count), encoded(FloatsToHold(count, dtype));
  Convert(values.data(), DType::kF32, encoded.data(), dtype, count);
  Convert(encoded.data(), dtype, values.data(), DType::kF32, count);
  const bool is_encoded = backend_.takes_16_bit_activations();
  buffers_.push_back(backend_.Upload(is_encoded ? encoded : values));
  return buffers_.back()->View(num_rows, num_cols, is_encoded ? dtype : DType::kF32);
}

const std::vector<Probe::Weights>& Probe::ExampleWeights() {
  if (!weights_.empty()) return weights_;
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    AddWeights(dtype, WeightFormat::kAsStored, 147, 10);
    AddWeights(dtype, WeightFormat::kAsStored, 2, 701);
  }
  AddWeights(DType::kF32, WeightFormat::kInt8, 83, 41);
  AddWeights(DType::kF32, WeightFormat::kInt4, 83, 41);
  // These differ only in how a block is read, so one row count for each kernel will do.
  for (const auto& [name, encoding] : kExampleEncodings) {
    const bool shuffles_inputs = encoding.offsets == Offsets::kZeroPoints;
    const NoiseWeights weights(encoding, 19, 73, shuffles_inputs);
    weights_.push_back({backend_.PackQuantized(weights.view()), std::string(name), {1, 2, 17}});
  }
  return weights_;
}

void Probe::AddWeights(DType dtype, WeightFormat format, int num_rows, int num_cols) {
  weights_.push_back(
      {NoiseMatrix(dtype, format, num_rows, num_cols),
       std::string(format == WeightFormat::kAsStored ? NameOf(dtype) : NameOf(format))});
}

std::unique_ptr<Matrix> Probe::NoiseMatrix(DType dtype, WeightFormat format, int num_rows,
                                           int num_cols) {
  const int count = num_rows * num_cols;
  std::vector<std::byte> stored(SizeOf(dtype) * count);
  Convert(Noise(count).data(), DType::kF32, stored.data(), dtype, count);
  const HostMatrix parts[] = {{stored.data(), dtype, num_rows, num_cols}};
  if (format == WeightFormat::kAsStored) return backend_.PackMatrix(parts);
  QuantizedMatrix quantized = QuantizedShape(parts, format);
  std::vector<std::byte> blocks(quantized.size_bytes());
  Quantize(parts, format, blocks.data());
  quantized.data = blocks.data();
  return backend_.PackQuantized(quantized);
}

void Probe::Record(std::string name, std::vector<float> values) {
  results_.push_back({std::move(name), std::move(values)});
}

void Probe::Record(std::string name, Rows rows) {
  // Download() takes only f32, so a 16-bit tensor passes for half as many floats.
  std::vector<float> values(int64_t{rows.num_rows} * rows.num_cols);
  const auto num_floats = static_cast<int>(FloatsToHold(std::ssize(values), rows.dtype));
  const std::span<const float> encoded = backend_.Download({rows.data, 1, num_floats, num_floats});
  Convert(encoded.data(), rows.dtype, values.data(), DType::kF32, values.size());
  if (rows.dtype != DType::kF32) name += " with a result in " + std::string(NameOf(rows.dtype));
  results_.push_back({std::move(name), std::move(values), rows.dtype});
}

}  // namespace kvrelay
