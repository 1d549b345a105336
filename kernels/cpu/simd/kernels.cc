// Compiled once for each instruction set, which the build names through HWY_BASELINE_TARGETS. No
// -m flag is involved: Highway enables the instructions only within its own namespace macros, so
// they cannot leak into an inline function that other code shares.

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/ceilings.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/ops.h"
#include "kernels/cpu/simd/quantized_matmul.h"

static_assert(HWY_TARGET == HWY_BASELINE_TARGETS);

namespace kvrelay {
namespace {

namespace simd = HWY_NAMESPACE;

template <bool kHasDot, bool kHasBf16Dot>
constexpr KernelTable MakeTable(const char* name, const KernelTable* extended) {
  constexpr int kRoundFlops = 2 * simd::kLanes * simd::kNumChains;
  KernelTable table = {
      .name = name,
      .extended = extended,
      .has_fused_multiply_add = HWY_TARGET != HWY_SSSE3,
      .has_bf16_dot = kHasBf16Dot,
      .num_lanes = simd::kLanes,
      .max_tile_rows = simd::kMaxTileRows,
      .run_op = simd::RunOp,
      .run_rows = simd::RunRows,
      .pack_tile = simd::PackTile<kHasBf16Dot>,
      .multiply = simd::Multiply<kHasBf16Dot>,
      .round_rows = simd::RoundRows<kHasDot>,
      .multiply_quantized = simd::MultiplyQuantized<kHasDot>,
      .attend = simd::Attend<kHasBf16Dot>,
      .rotate = simd::Rotate,
      .flush_tiny = simd::FlushTinyValues,
      .f32_peak = {kRoundFlops, simd::SpinFloats<simd::Term::kFloat>},
      .read_streams = simd::ReadStreams,
  };
  if constexpr (kHasDot) table.int8_peak = {4 * kRoundFlops, simd::SpinBytes<kHasDot>};
  if constexpr (kHasBf16Dot) {
    table.bf16_peak = {2 * kRoundFlops, simd::SpinFloats<simd::Term::kPair>};
  }
  return table;
}

#if HWY_TARGET == HWY_AVX3
constexpr KernelTable kBf16Table = MakeTable<true, true>(KVRELAY_KERNEL_NAME "_bf16", nullptr);
constexpr const KernelTable* kWithBf16 = &kBf16Table;
#elif HWY_TARGET != HWY_SSSE3
constexpr const KernelTable* kWithBf16 = nullptr;
#endif

#if HWY_TARGET == HWY_SSSE3
constexpr const KernelTable* kWithDot = nullptr;
#else
constexpr KernelTable kDotTable = MakeTable<true, false>(KVRELAY_KERNEL_NAME "_dot", kWithBf16);
constexpr const KernelTable* kWithDot = &kDotTable;
#endif

}  // namespace

extern constexpr KernelTable KVRELAY_KERNEL_TABLE =
    MakeTable<false, false>(KVRELAY_KERNEL_NAME, kWithDot);

}  // namespace kvrelay
