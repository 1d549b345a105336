// What the contract tests share. They keep their tensors in host memory, so a back end with memory
// of its own is wrapped in one that copies each op's tensors to the device and back.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <limits>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "kernels/quantize.h"

namespace kvrelay {

inline constexpr DType kDTypes[] = {DType::kF32, DType::kF16, DType::kBF16};
inline constexpr DType kKvDTypes[] = {DType::kF32, DType::kF16, DType::kBF16, DType::kInt8,
                                      DType::kFp8};
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Ends the name of a CPU back end whose activations are bf16.
inline constexpr std::string_view kRoundingSuffix = "_rounding";

// Rows with a gap of NaN between them, so that a stray read or write shows, and none after the
// last, so that a sanitizer sees an overrun.
class Grid {
 public:
  // Full of NaN.
  Grid(int num_rows, int num_cols);
  Grid(int num_rows, int num_cols, std::span<const float> values);

  Rows rows() { return {storage_.data(), num_rows_, num_cols_, num_cols_ + kGap}; }
  Rows rows(int first, int count) { return rows().Slice(first, count); }
  float* row(int index) { return rows().row(index); }

  // Row after row. Fails the test if a gap was written.
  std::vector<float> Values() const;

 private:
  static constexpr int kGap = 3;

  int num_rows_;
  int num_cols_;
  std::vector<float> storage_;
};

// A tensor of one row, such as a bias, for an op to read.
inline Rows VectorOf(const std::vector<float>& values) {
  const int size = static_cast<int>(values.size());
  return {const_cast<float*>(values.data()), 1, size, size};
}

std::vector<std::byte> Encode(std::span<const float> values, DType dtype);
// The values that `dtype` can hold.
std::vector<float> Rounded(std::span<const float> values, DType dtype);
// The same for consecutive heads of KV, in the host layout of kv_store.h, which may have scales.
std::vector<std::byte> EncodeKv(std::span<const float> values, DType dtype, int head_dim);
std::vector<float> RoundedKv(std::span<const float> values, DType dtype, int head_dim);

std::unique_ptr<Matrix> QuantizeOn(Backend& backend, std::span<const HostMatrix> parts,
                                   WeightFormat format);

// Each element is within tolerance * (1 + |expected|).
testing::AssertionResult Near(std::span<const float> actual, std::span<const double> expected,
                              double tolerance);
// Also fails on NaN, which two broken runs would agree on.
testing::AssertionResult SameBits(std::span<const float> actual, std::span<const float> expected);

// Runs for each of BackendNames().
class BackendTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  std::unique_ptr<Backend> CreateBackend(int num_threads) const;

  // A GPU rounds the inputs of its products to 16 bits, and sums in an order that varies.
  bool is_gpu() const { return GetParam() == "cuda"; }
  // Whether the inputs that meet weights or KV of this type are rounded to it.
  bool RoundsInputs(DType dtype) const {
    return is_gpu() || (dtype == DType::kBF16 && GetParam().ends_with(kRoundingSuffix));
  }
  // The same bits on a CPU, and within `gpu_tolerance` on a GPU.
  testing::AssertionResult Same(std::span<const float> actual, std::span<const float> expected,
                                double gpu_tolerance) const;

  // Seeded, and uniform in [-magnitude, magnitude].
  std::vector<float> Noise(int count, float magnitude = 1);
  int Below(int limit) { return static_cast<int>(random_() % limit); }

  std::mt19937 random_{1};
  std::unique_ptr<Backend> backend_;  // on one thread
};

// Each program of the suite defines these. The second sets `absence` if this machine lacks the
// device.
std::vector<std::string> BackendNames();
std::unique_ptr<Backend> CreateNamedBackend(const std::string& name, int num_threads,
                                            std::string& absence);

#define KVRELAY_FOR_EACH_BACKEND(suite)                                \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(BackendNames()), \
                           [](const auto& test) { return test.param; })

}  // namespace kvrelay
