// Holds the emulation's fragments to CuTe's account of the same instructions. Exits with the number
// of elements on which they differ.
#include <algorithm>
#include <cute/tensor.hpp>

#include "tests/cuda/emulation/fragments.h"

namespace {

using namespace kvrelay::emulation;

template <typename Instruction>
int ProductFaults() {
  using Traits = cute::MMA_Traits<Instruction>;
  int faults = 0;
  // CuTe counts down the columns, and holds the right operand transposed.
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      faults += typename Traits::ALayout()(lane, i) !=
                LeftElement(lane, i).row + 16 * LeftElement(lane, i).col;
    }
    for (int i = 0; i < 4; ++i) {
      faults += typename Traits::BLayout()(lane, i) !=
                RightElement(lane, i).col + 8 * RightElement(lane, i).row;
      faults += typename Traits::CLayout()(lane, i) !=
                SumElement(lane, i).row + 16 * SumElement(lane, i).col;
    }
  }
  return faults;
}

// Both layouts give the place of a lane's bit in one common order.
template <typename Instruction>
int LoadFaults(bool transposes) {
  using Traits = cute::Copy_Traits<Instruction>;
  int faults = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto [row, col] = MatrixElement(lane, i % 2, transposes);
      faults += typename Traits::DstLayout()(lane, 16 * i) !=
                typename Traits::SrcLayout()(i / 2 * 8 + row, 16 * col);
    }
  }
  return faults;
}

}  // namespace

int main() {
  return std::min(255, ProductFaults<cute::SM80_16x8x16_F32F16F16F32_TN>() +
                           ProductFaults<cute::SM80_16x8x16_F32BF16BF16F32_TN>() +
                           LoadFaults<cute::SM75_U32x4_LDSM_N>(false) +
                           LoadFaults<cute::SM75_U16x8_LDSM_T>(true));
}
