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

// Leaves every row to VNNI.
struct NoMatrixUnit {
  template <class Dot, class Scales>
  HWY_INLINE int AddFirstRows(const Dot&, const Scales&, const typename Dot::Input*,
                              int /*num_rows*/, float* /*sums*/) const {
    return 0;
  }
};

// A MatrixUnit may take the first rows of each block. It returns how many it took.
template <class MatrixUnit = NoMatrixUnit>
struct PanelPairs {
  template <class Kind, bool kHasDot>
  static void Multiply(const QuantizedTask& task) {
    using Dot = Unpacked<ByteDot<Kind, true>, 2>;  // It takes half of the registers.
    const MatrixUnit unit;
    const int num_rows = task.rows.size(), num_blocks = task.weights.num_blocks();
    const BlockEncoding& encoding = task.weights.encoding;
    const EvenSplit prefetched_rows(num_rows, num_blocks);
    const int64_t panel_bytes = task.weights.panel_bytes();
    SuperblockReader<Kind> readers[] = {SuperblockReader<Kind>(encoding),
                                        SuperblockReader<Kind>(encoding)};
    HWY_ALIGN float sums[kMaxBlockRows * kPairWidth];
    for (int panel = task.panels.begin; panel < task.panels.end; panel += 2) {
      // A last panel without a partner is multiplied twice, and written once.
      const int num_panels = std::min(2, task.panels.end - panel),
                first_col = panel * kBlockOutputs;
      const std::byte* const start = task.weights.data + panel * panel_bytes;
      const std::byte* next = start;
      std::fill_n(sums, num_rows * kPairWidth, 0.0F);
      for (int first = 0; first < num_blocks; first += readers[0].superblock_size()) {
        const int count = readers[0].SizeFrom(first, num_blocks);
        // Between them, the two prefetch the next pair as one stream, which is read faster.
        const int64_t done = next - start;
        readers[0].Read(next, 2 * panel_bytes + done);
        const int64_t size_bytes = readers[0].End(count) - next;
        readers[1].Read(next + (num_panels - 1) * panel_bytes, panel_bytes + done + size_bytes);
        for (int b = 0; b < count; ++b) {
          const Range share = prefetched_rows[first + b];
          PrefetchOutputs<kPairWidth>(
              task.output, {task.rows.begin + share.begin, task.rows.begin + share.end}, first_col);
          AddPair(unit, Dot(readers[0].Visit(b), readers[1].Visit(b)),
                  BlockScales<Kind, 2>(readers, b), InputsOf<Dot>(task, first + b), num_rows, sums);
        }
        next += size_bytes;
      }
      num_panels == 2
          ? WriteOutputs<kPairWidth>(task.output, task.rows, first_col, sums)
          : WriteOutputs<kBlockOutputs>(task.output, task.rows, first_col, sums, kPairWidth);
    }
  }

 private:
  template <class Dot, class Scales>
  static HWY_INLINE void AddPair(const MatrixUnit& unit, const Dot& dot, const Scales& scales,
                                 const typename Dot::Input* inputs, int num_rows, float* sums) {
    constexpr int kRows = 3;
    int row = unit.AddFirstRows(dot, scales, inputs, num_rows, sums);
    for (; row + kRows <= num_rows; row += kRows) {
      AddBlock<kRows>(dot, scales, inputs + row, sums + row * kPairWidth);
    }
    for (; row < num_rows; ++row) AddBlock<1>(dot, scales, inputs + row, sums + row * kPairWidth);
  }
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
