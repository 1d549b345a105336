// Compiled once for each instruction set, which the build names through HWY_BASELINE_TARGETS. No
// -m flag is involved: Highway enables the instructions only within its own namespace macros, so
// they cannot leak into an inline function that other code shares.

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/ceilings.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/ops.h"
#include "kernels/cpu/simd/quantized_matmul.h"

static_assert(HWY_TARGET == HWY_BASELINE_TARGETS);

namespace kvrelay {
namespace {

namespace simd = HWY_NAMESPACE;

template <bool kHasDot>
constexpr KernelTable MakeTable(const char* name, const KernelTable* with_dot) {
  return {
      .name = name,
      .with_dot = with_dot,
      .num_lanes = simd::kLanes,
      .max_tile_rows = simd::kMaxTileRows,
      .run_op = simd::RunOp,
      .multiply = simd::Multiply,
      .round_rows = simd::RoundRows<kHasDot>,
      .multiply_quantized = simd::MultiplyQuantized<kHasDot>,
      .attend = simd::Attend,
      .rotate = simd::Rotate,
      .flops_per_round = 2 * simd::kLanes * simd::kNumChains,
      .spin_multiply_adds = simd::SpinMultiplyAdds,
      .read_streams = simd::ReadStreams,
  };
}

#if HWY_TARGET == HWY_SSSE3
constexpr const KernelTable* kWithDot = nullptr;
#else
constexpr KernelTable kDotTable = MakeTable<true>(KVRELAY_KERNEL_NAME "_dot", nullptr);
constexpr const KernelTable* kWithDot = &kDotTable;
#endif

}  // namespace

extern constexpr KernelTable KVRELAY_KERNEL_TABLE = MakeTable<false>(KVRELAY_KERNEL_NAME, kWithDot);

}  // namespace kvrelay
