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

Rows Probe::NoiseRows(int num_rows, int num_cols) {
  buffers_.push_back(backend_.Upload(Noise(num_rows * num_cols)));
  return buffers_.back()->View(num_rows, num_cols);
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
  const int count = num_rows * num_cols;
  std::vector<std::byte> stored(SizeOf(dtype) * count);
  Convert(Noise(count).data(), DType::kF32, stored.data(), dtype, count);
  const HostMatrix parts[] = {{stored.data(), dtype, num_rows, num_cols}};
  if (format == WeightFormat::kAsStored) {
    weights_.push_back({backend_.PackMatrix(parts), std::string(NameOf(dtype))});
    return;
  }
  QuantizedMatrix quantized = QuantizedShape(parts, format);
  std::vector<std::byte> blocks(quantized.size_bytes());
  Quantize(parts, format, blocks.data());
  quantized.data = blocks.data();
  weights_.push_back({backend_.PackQuantized(quantized), std::string(NameOf(format))});
}

void Probe::Record(std::string name, std::vector<float> values) {
  results_.push_back({std::move(name), std::move(values)});
}

void Probe::Record(std::string name, Rows rows) {
  const std::span<const float> values = backend_.Download(rows);
  Record(std::move(name), std::vector(values.begin(), values.end()));
}

}  // namespace kvrelay
