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

// Each warp of a warpgroup has 16 of the 64 rows, in the fragments of a warp's own product.
int WarpgroupFaults() {
  using Traits = cute::MMA_Traits<
      cute::SM90_64x64x16_F32BF16BF16_RS<cute::GMMA::Major::K, cute::GMMA::Major::MN>>;
  int faults = 0;
  for (int thread = 0; thread < 128; ++thread) {
    const int lane = thread % 32, first_row = thread / 32 * 16;
    for (int i = 0; i < 8; ++i) {
      const auto [row, col] = LeftElement(lane, i);
      faults += Traits::ALayout()(thread, i) != first_row + row + 64 * col;
    }
    for (int i = 0; i < 32; ++i) {
      const auto [row, col] = SumElement(lane, i % 4);
      faults += Traits::CLayout()(thread, i) != first_row + row + 64 * (i / 4 * 8 + col);
    }
  }
  for (int offset = 0; offset < 4096; ++offset) {
    faults += cute::Swizzle<3, 4, 3>()(offset) != Swizzled(offset);
  }
  return faults;
}

}  // namespace

int main() {
  return std::min(255, WarpgroupFaults() + ProductFaults<cute::SM80_16x8x16_F32F16F16F32_TN>() +
                           ProductFaults<cute::SM80_16x8x16_F32BF16BF16F32_TN>() +
                           LoadFaults<cute::SM75_U32x4_LDSM_N>(false) +
                           LoadFaults<cute::SM75_U16x8_LDSM_T>(true));
}
