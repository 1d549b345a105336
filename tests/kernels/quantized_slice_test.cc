#include "kernels/quantized_slice.h"

#include <gtest/gtest.h>

#include <vector>

#include "kernels/reference/noise_weights.h"

namespace kvrelay {
namespace {

std::vector<float> WeightsOf(const QuantizedMatrix& matrix, int row, int first_col, int num_cols) {
  std::vector<float> weights(matrix.num_cols);
  matrix.ReadRow(row, /*add=*/false, weights.data());
  return {weights.begin() + first_col, weights.begin() + first_col + num_cols};
}

TEST(QuantizedSliceTest, ASliceHasExactlyTheWeightsOfTheWholeInEveryEncoding) {
  for (const auto& [name, encoding] : kExampleEncodings) {
    const NoiseWeights whole(encoding, 60, 768);
    for (const int num_cols : {96, 256, 384}) {
      const std::optional<BlockEncoding> own = EncodingOfSlices(encoding, num_cols);
      ASSERT_EQ(own.has_value(), !encoding.has_factors || num_cols == 256) << name;
      if (!own) continue;
      // The first slice is a whole panel on both sides, and the second straddles panels.
      QuantizedMatrix part{*own, 16 + 23, num_cols};
      std::vector<std::byte> bytes(part.size_bytes());
      part.data = bytes.data();
      CopySlice(whole.view(), {16, 16, num_cols}, part, 0, bytes.data());
      CopySlice(whole.view(), {35, 23, num_cols}, part, 16, bytes.data());
      for (int row = 0; row < part.num_rows; ++row) {
        EXPECT_EQ(WeightsOf(part, row, 0, num_cols),
                  WeightsOf(whole.view(), row + (row < 16 ? 16 : 19), num_cols, num_cols))
            << name << ", " << num_cols << " columns, row " << row;
      }
    }
    EXPECT_FALSE(EncodingOfSlices(encoding, 48));
  }
}

}  // namespace
}  // namespace kvrelay
