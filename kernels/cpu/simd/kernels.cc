// Compiled once for each instruction set, which the build names through HWY_BASELINE_TARGETS. No
// -m flag is involved: Highway enables the instructions only within its own namespace macros, so
// they cannot leak into an inline function that other code shares.

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/ceilings.h"
#include "kernels/cpu/simd/convolution.h"
#include "kernels/cpu/simd/delta_rule.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/ops.h"
#include "kernels/cpu/simd/quantized_matmul.h"

#if HWY_TARGET == HWY_AVX3
#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/simd/panel_pairs.h"
#elif HWY_TARGET == HWY_SSSE3
#include "kernels/cpu/simd/emulated_fma.h"
#elif HWY_ARCH_ARM
#include "kernels/cpu/simd/i8mm.h"
#endif

static_assert(HWY_TARGET == HWY_BASELINE_TARGETS);

namespace kvrelay {
namespace {

namespace simd = HWY_NAMESPACE;

constexpr int kRoundFlops = 2 * simd::kLanes * simd::kNumChains;

// SSSE3 has no fused multiply-add, so it rounds its products differently.
constexpr const char* kFamily = HWY_TARGET == HWY_SSSE3 ? "cpu-ssse3" : "cpu";

constexpr KernelTable kPlain = {
    .name = KVRELAY_KERNEL_NAME,
    .f32_family = kFamily,
    .bf16_family = kFamily,
    .row_block_bytes = (HWY_TARGET == HWY_AVX3 ? 512 : 256) << 10,
    .num_lanes = simd::kLanes,
    .max_tile_rows = simd::kMaxTileRows,
    .run_op = simd::RunOp,
    .run_rows = simd::RunRows,
    .pack_tile = simd::PackTile<InputForm::kBf16>,
    .multiply = simd::Multiply,
    .round_rows = simd::RoundRows<false>,
    .multiply_quantized = simd::MultiplyQuantized<false>,
#if HWY_TARGET == HWY_SSSE3
    .multiply_quantized_fused = simd::MultiplyQuantizedWithEmulatedFma,
#endif
    .attend = simd::Attend<InputForm::kBf16>,
    .rotate = simd::Rotate,
    .narrow_to_bf16 = simd::NarrowToBf16,
    .narrow_to_f16 = simd::NarrowToF16,
    .convolve = simd::Convolve<simd::NativeFma>,
    .compute_gates = simd::ComputeGates,
    .update_strip = simd::UpdateStrip<simd::NativeFma>,
#if HWY_TARGET == HWY_SSSE3
    .convolve_fused = simd::Convolve<simd::ScalarFma>,
    .update_strip_fused = simd::UpdateStrip<simd::ScalarFma>,
#endif
    .f32_peak = {kRoundFlops, simd::SpinFloats<simd::Term::kFloat>},
    .read_streams = simd::ReadStreams,
};

template <class ManyRows>
constexpr KernelTable WithBytes(const char* name, unsigned features) {
  KernelTable table = kPlain;
  table.name = name;
  table.features = features;
  table.round_rows = simd::RoundRows<true>;
  table.multiply_quantized = simd::MultiplyQuantized<true, ManyRows>;
  table.int8_peak = {4 * kRoundFlops, simd::SpinBytes<true>};
  return table;
}

#if HWY_TARGET == HWY_AVX3

constexpr KernelTable Avx512Bf16() {
  KernelTable table = WithBytes<simd::PanelPairs<>>("avx512_bf16", kByteDot | kBf16Dot);
  table.product_form = table.attention_form = InputForm::kBf16Pairs;
  // The processors that prefer this table are AMD's, and Zen 5 reads a single stream fastest.
  table.streaming = {.is_single = true, .prefetch_bytes = 8192};
  table.min_block_rows = 132;
  table.pack_tile = simd::PackTile<InputForm::kBf16Pairs>;
  table.multiply = simd::MultiplyWithPairs<>;
  table.attend = simd::Attend<InputForm::kBf16Pairs>;
  table.bf16_peak = {2 * kRoundFlops, simd::SpinFloats<simd::Term::kPair>};
  return table;
}

constexpr KernelTable kAmxInt8 =
    WithBytes<simd::PanelPairs<simd::AmxBytes<AmxRegisters>>>("amx_int8", kByteDot | kByteMatrix);

constexpr KernelTable AmxBf16() {
  KernelTable table = kAmxInt8;
  table.name = "amx_bf16";
  table.features |= kBf16Dot;
  table.bf16_family = "cpu-amx";
  table.product_form = InputForm::kBf16Amx;
  table.pack_tile = simd::PackTile<InputForm::kBf16Amx>;
  table.multiply = simd::MultiplyWithAmx<AmxRegisters>;
  return table;
}

// AMX is listed last, so only --cpu-target selects it: its speed is unmeasured, and amx_bf16 has
// bits of its own.
constexpr KernelTable kTables[] = {Avx512Bf16(),
                                   WithBytes<simd::PanelPairs<>>("avx512_dot", kByteDot), kPlain,
                                   kAmxInt8, AmxBf16()};
#elif HWY_TARGET == HWY_AVX2
constexpr KernelTable kTables[] = {WithBytes<simd::EachPanel>("avx2_dot", kByteDot), kPlain};
#elif HWY_ARCH_ARM
constexpr KernelTable kTables[] = {WithBytes<simd::RowPairs>("neon_i8mm", kByteDot | kByteMatrix),
                                   WithBytes<simd::EachPanel>("neon_dot", kByteDot), kPlain};
#else
constexpr KernelTable kTables[] = {kPlain};
#endif

}  // namespace

extern constexpr std::span<const KernelTable> KVRELAY_KERNEL_TABLE = kTables;

}  // namespace kvrelay
