#include "tests/kernels/backend_fixture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/kernels/e4m3_definition.h"

namespace kvrelay {

Grid::Grid(int num_rows, int num_cols)
    : num_rows_(num_rows),
      num_cols_(num_cols),
      storage_(num_rows * (num_cols + kGap) - kGap, kNan) {}

Grid::Grid(int num_rows, int num_cols, std::span<const float> values) : Grid(num_rows, num_cols) {
  for (int r = 0; r < num_rows; ++r) std::copy_n(&values[r * num_cols], num_cols, row(r));
}

std::vector<float> Grid::Values() const {
  std::vector<float> values;
  for (int r = 0; r < num_rows_; ++r) {
    const float* row = &storage_[r * (num_cols_ + kGap)];
    values.insert(values.end(), row, row + num_cols_);
    for (int i = 1; r > 0 && i <= kGap; ++i) {
      if (!std::isnan(row[-i])) ADD_FAILURE() << "the gap before row " << r << " was written";
    }
  }
  return values;
}

std::vector<std::byte> Encode(std::span<const float> values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * SizeOf(dtype));
  Convert(values.data(), DType::kF32, bytes.data(), dtype, values.size());
  return bytes;
}

std::vector<float> Rounded(std::span<const float> values, DType dtype) {
  std::vector<float> rounded(values.size());
  Convert(Encode(values, dtype).data(), dtype, rounded.data(), DType::kF32, values.size());
  return rounded;
}

std::vector<std::byte> EncodeKv(std::span<const float> values, DType dtype, int head_dim) {
  if (!HasScales(dtype)) return Encode(values, dtype);
  std::vector<std::byte> bytes;
  std::vector<float> scales;
  for (size_t first = 0; first < values.size(); first += head_dim) {
    const std::span<const float> head = values.subspan(first, head_dim);
    float largest = 0;
    for (const float value : head) largest = std::max(largest, std::abs(value));
    scales.push_back(largest / (dtype == DType::kInt8 ? 127.0F : 448.0F));
    for (const float value : head) {
      const float quotient = value / scales.back();
      bytes.push_back(static_cast<std::byte>(dtype == DType::kInt8 ? std::lrint(quotient)
                                                                   : NearestE4m3(quotient)));
    }
  }
  for (const std::byte byte : std::as_bytes(std::span(scales))) bytes.push_back(byte);
  return bytes;
}

std::vector<float> RoundedKv(std::span<const float> values, DType dtype, int head_dim) {
  if (!HasScales(dtype)) return Rounded(values, dtype);
  const std::vector<std::byte> bytes = EncodeKv(values, dtype, head_dim);
  std::vector<float> rounded(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    float scale = 0;
    std::memcpy(&scale, &bytes[values.size() + i / head_dim * sizeof(scale)], sizeof(scale));
    const double code = dtype == DType::kInt8 ? static_cast<int8_t>(bytes[i])
                                              : DefinedE4m3Value(static_cast<int>(bytes[i]));
    rounded[i] = static_cast<float>(code) * scale;
  }
  return rounded;
}

std::unique_ptr<Matrix> QuantizeOn(Backend& backend, std::span<const HostMatrix> parts,
                                   WeightFormat format) {
  QuantizedMatrix quantized = QuantizedShape(parts, format);
  std::vector<std::byte> blocks(quantized.size_bytes());
  Quantize(parts, format, blocks.data());
  quantized.data = blocks.data();
  return backend.PackQuantized(quantized);
}

testing::AssertionResult Near(std::span<const float> actual, std::span<const double> expected,
                              double tolerance) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]))) continue;
    return testing::AssertionFailure()
           << "[" << i << "] is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult SameBits(std::span<const float> actual, std::span<const float> expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] && std::signbit(actual[i]) == std::signbit(expected[i])) continue;
    return testing::AssertionFailure()
           << "[" << i << "] is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

void BackendTest::SetUp() {
  std::string absence;
  backend_ = CreateNamedBackend(GetParam(), 1, absence);
  if (!absence.empty()) GTEST_SKIP() << absence;
  ASSERT_NE(backend_, nullptr);
}

std::unique_ptr<Backend> BackendTest::CreateBackend(int num_threads) const {
  std::string absence;
  return CreateNamedBackend(GetParam(), num_threads, absence);
}

testing::AssertionResult BackendTest::Same(std::span<const float> actual,
                                           std::span<const float> expected,
                                           double gpu_tolerance) const {
  if (!is_gpu()) return SameBits(actual, expected);
  return Near(actual, std::vector<double>(expected.begin(), expected.end()), gpu_tolerance);
}

std::vector<float> BackendTest::Noise(int count, float magnitude) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<float>(random_()) * 0x1p-31F - 1) * magnitude;
  return values;
}

}  // namespace kvrelay
