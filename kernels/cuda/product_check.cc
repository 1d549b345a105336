#include "kernels/cuda/product_check.h"

#include <cmath>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cuda/cuda_matrix.h"
#include "kernels/reference/noise_weights.h"

namespace kvrelay::cuda {
namespace {

constexpr int kCheckedRows = 70;
constexpr int kCheckedOutputs = 83;
// As a share of the sum of the terms' magnitudes. It is what rounding each to bf16 can cost, and as
// much again for rounding the result.
constexpr double kProductTolerance = 0x1p-7;

// Rows of `stride` values, padded with zeros. Each has the largest FP8 level, and one of a few
// scales.
std::vector<float> Fp8Noise(int num_inputs, int64_t stride) {
  constexpr uint32_t kLargestCode = 0x7E;
  std::minstd_rand random;
  std::vector<float> x(kCheckedRows * stride);
  for (int row = 0; row < kCheckedRows; ++row) {
    for (int col = 0; col < num_inputs; ++col) {
      const uint32_t code = col == row % num_inputs ? kLargestCode : kLargestCode - random() % 32;
      x[row * stride + col] = std::ldexp(Fp8Level(code + random() % 2 * 128), -8 - row % 3);
    }
  }
  return x;
}

void CompareWithLoop(const std::vector<float>& actual, const QuantizedMatrix& weights,
                     const std::vector<float>& x, int64_t stride) {
  std::vector<float> row_weights(weights.num_cols);
  for (int output = 0; output < kCheckedOutputs; ++output) {
    weights.ReadRow(output, /*add=*/false, row_weights.data());
    for (int row = 0; row < kCheckedRows; ++row) {
      double sum = 0, magnitude = 0;
      for (int col = 0; col < weights.num_cols; ++col) {
        const double term = double{x[row * stride + col]} * row_weights[col];
        sum += term;
        magnitude += std::abs(term);
      }
      const float got = actual[row * kCheckedOutputs + output];
      if (std::abs(got - sum) <= kProductTolerance * magnitude) continue;  // False for NaN.
      throw std::runtime_error("a product gave " + std::to_string(got) + " in row " +
                               std::to_string(row) + " at output " + std::to_string(output) +
                               ", where the reference gives " + std::to_string(sum));
    }
  }
}

}  // namespace

void CheckProduct(const BlockEncoding& encoding, int num_inputs, const ProductLauncher& launch,
                  const Stream& stream, Uploader& uploader) {
  const NoiseWeights weights(encoding, kCheckedOutputs, num_inputs);
  const std::unique_ptr<Matrix> matrix = UploadMatrix(weights.view(), stream, uploader);
  Rows x = InputsFor(ViewOf(*matrix), kCheckedRows);
  const std::vector<float> values = Fp8Noise(num_inputs, x.stride);
  std::vector<std::byte> encoded(values.size() * SizeOf(x.dtype));
  Convert(values.data(), DType::kF32, encoded.data(), x.dtype, values.size());

  std::vector<float> actual(size_t{kCheckedRows} * kCheckedOutputs);
  constexpr int64_t kOutBytes = sizeof(float) * kCheckedRows * kCheckedOutputs;
  const Memory inputs = Memory::OnDevice(std::ssize(encoded), stream);
  const Memory sums = Memory::OnDevice(sizeof(float) * kSumsPerProcessor, stream);
  const Memory out = Memory::OnDevice(kOutBytes, stream),
               results = Memory::Pinned(kOutBytes, stream);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    x.data = uploader.Send<std::byte>(encoded, inputs.data());  // A launch may reorder them.
    launch({.x = x,
            .weights = ViewOf(*matrix),
            .out = {out.data(), kCheckedRows, kCheckedOutputs, kCheckedOutputs, dtype}},
           {sums.data<float>(), /*num_processors=*/1});
    stream.Copy(results.data(), out.data(), kOutBytes, cudaMemcpyDeviceToHost);
    stream.Wait();
    Convert(results.data(), dtype, actual.data(), DType::kF32, actual.size());
    CompareWithLoop(actual, weights.view(), values, x.stride);
  }
}

}  // namespace kvrelay::cuda
