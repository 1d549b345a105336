// The quantised product of many rows in AVX-512 with VNNI, whose dot products outrun the loads of
// MultiplyManyRows(). Here a block of weights stays in registers while all rows pass, and each
// input meets two panels.
#pragma once

#include <algorithm>

#include "kernels/cpu/simd/quantized_matmul.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

static_assert(kBlockVectors == 1);

inline constexpr int kPairWidth = 2 * kBlockOutputs;

// One block of two panels, unpacked. It takes half of the registers.
template <WeightFormat kFormat>
struct HeldBlocks : ByteDot<kFormat, true> {
  using Dot = ByteDot<kFormat, true>;

  HWY_INLINE HeldBlocks(const std::byte* first, int64_t panel_stride) : Dot(first) {
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kBlockQuads; ++i) {
      quads[i / 2][i % 2] = Pinned(Dot(first + i % 2 * panel_stride).Weights(i / 2, 0));
    }
  }
  HWY_INLINE Ints Weights(int quad, int v) const { return quads[quad][v]; }

  Ints quads[kBlockQuads][2];
};

// Leaves every row to VNNI.
struct NoMatrixUnit {
  template <class Blocks>
  HWY_INLINE int AddFirstRows(const Blocks&, const BlockScales<2>&, const InputBlock<int8_t>*,
                              int /*num_rows*/, float* /*sums*/) const {
    return 0;
  }
};

// A MatrixUnit may take the first rows of each block. It returns how many it took.
template <class MatrixUnit = NoMatrixUnit>
struct PanelPairs {
  template <WeightFormat kFormat, bool kHasDot>
  static void Multiply(const QuantizedTask& task) {
    constexpr int kRows = 3;
    const MatrixUnit unit;
    const int num_rows = task.rows.size(), num_blocks = task.weights.num_blocks();
    const EvenSplit prefetched_rows(num_rows, num_blocks);
    const int64_t panel_bytes = task.weights.panel_bytes();
    HWY_ALIGN float sums[kMaxBlockRows * kPairWidth];
    for (int panel = task.panels.begin; panel < task.panels.end; panel += 2) {
      // A last panel without a partner is multiplied twice, and written once.
      const int num_panels = std::min(2, task.panels.end - panel);
      const int64_t stride = (num_panels - 1) * panel_bytes;
      const std::byte* block = task.weights.data + panel * panel_bytes;
      uintptr_t upcoming = AddressOf(block) + 2 * panel_bytes;
      const auto* inputs =
          reinterpret_cast<const InputBlock<int8_t>*>(task.inputs) + task.rows.begin;
      std::fill_n(sums, num_rows * kPairWidth, 0.0F);
      for (int b = 0; b < num_blocks; ++b) {
        const Range share = prefetched_rows[b];
        PrefetchOutputs<kPairWidth>(task.output,
                                    {task.rows.begin + share.begin, task.rows.begin + share.end},
                                    panel * kBlockOutputs);
        Prefetch<2 * BlockBytes(kFormat)>(upcoming);
        const HeldBlocks<kFormat> dot(block, stride);
        const BlockScales<2> scales(block, stride);
        int row = unit.AddFirstRows(dot, scales, inputs, num_rows, sums);
        for (; row + kRows <= num_rows; row += kRows) {
          AddBlock<kRows>(dot, scales, inputs + row, sums + row * kPairWidth);
        }
        for (; row < num_rows; ++row)
          AddBlock<1>(dot, scales, inputs + row, sums + row * kPairWidth);
        block += BlockBytes(kFormat);
        upcoming += 2 * BlockBytes(kFormat);
        inputs += task.output.out.num_rows;
      }
      const int first_col = panel * kBlockOutputs;
      num_panels == 2
          ? WriteOutputs<kPairWidth>(task.output, task.rows, first_col, sums)
          : WriteOutputs<kBlockOutputs>(task.output, task.rows, first_col, sums, kPairWidth);
    }
  }
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
