// Compiled once for each instruction set, which the build names through HWY_BASELINE_TARGETS. No
// -m flag is involved: Highway enables the instructions only within its own namespace macros, so
// they cannot leak into an inline function that other code shares.

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/ceilings.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/rowwise.h"

static_assert(HWY_TARGET == HWY_BASELINE_TARGETS);

namespace kvrelay {

namespace simd = HWY_NAMESPACE;

extern constexpr KernelTable KVRELAY_KERNEL_TABLE = {
    .name = KVRELAY_KERNEL_NAME,
    .num_lanes = simd::kLanes,
    .max_tile_rows = simd::kMaxTileRows,
    .multiply = simd::Multiply,
    .attend = simd::Attend,
    .normalize = simd::Normalize,
    .activate = simd::Activate,
    .rotate = simd::Rotate,
    .flops_per_round = 2 * simd::kLanes * simd::kNumChains,
    .spin_multiply_adds = simd::SpinMultiplyAdds,
    .read_streams = simd::ReadStreams,
};

}  // namespace kvrelay
