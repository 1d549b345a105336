// The emulation is of a GPU with instructions for E4M3, so no kernel here takes the path of sm_80.
// These tests call both paths directly.
#include "kernels/cuda/kv_codes.h"

#include <gtest/gtest.h>

#include "tests/kernels/e4m3_definition.h"

namespace kvrelay::cuda {
namespace {

TEST(KvCodesTest, WidensEveryFp8CodeInEveryPlaceWithOrWithoutTheInstruction) {
  for (int first = 0; first < 256; ++first) {
    Pack<Fp8, kEight> codes;
    for (int i = 0; i < kEight; ++i) codes.at[i] = static_cast<Fp8>((first + 37 * i) % 256);
    for (const Eight& values : {ValuesOf<true>(codes), ValuesOf<false>(codes)}) {
      for (int i = 0; i < kEight; ++i) {
        const auto expected = static_cast<float>(DefinedE4m3Value(static_cast<int>(codes.at[i])));
        ASSERT_TRUE(std::isnan(expected)
                        ? std::isnan(values.at[i])
                        : BitCast<uint32_t>(values.at[i]) == BitCast<uint32_t>(expected))
            << values.at[i] << " is not " << expected;
      }
    }
  }
}

TEST(KvCodesTest, RoundsToTheNearestFp8CodeAndSaturatesWithOrWithoutTheInstruction) {
  std::vector<float> cases = E4m3RoundingCases();
  cases.insert(cases.end(), {464, 465, -480, 671, -3e38F});
  for (size_t first = 0; first < cases.size(); ++first) {
    const Eight values = EightOf([&](int i) { return cases[(first + 37 * i) % cases.size()]; });
    for (const auto& codes : {Fp8CodesOf<true>(values), Fp8CodesOf<false>(values)}) {
      for (int i = 0; i < kEight; ++i) {
        ASSERT_EQ(static_cast<uint8_t>(codes.at[i]), NearestE4m3(values.at[i])) << values.at[i];
      }
    }
  }
}

}  // namespace
}  // namespace kvrelay::cuda
