// Matrix products in AMX. `Registers` is AmxRegisters, or an emulation of it in a test.
//
// Integer sums are exact, so the quantised product has the bits of every other target. The bf16
// instruction adds its terms in an order of its own, so that product does not.
#pragma once

#include <algorithm>

#include "kernels/cpu/simd/amx_registers.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/panel_pairs.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

static_assert(kLanes == kAmxSide);

// The first register of each role. Sums are [row half][output half].
inline constexpr int kSumsRegister = 0, kInputsRegister = 4, kWeightsRegister = 6;
inline constexpr int kTermBytes = 4;

// For products that take `num_terms` terms at a time.
constexpr AmxShapes ShapesFor(int num_terms) {
  AmxShapes shapes;
  for (int i = 0; i < 8; ++i) {
    const bool is_inputs = i >= kInputsRegister && i < kWeightsRegister;
    shapes.row_bytes[i] = (is_inputs ? num_terms : kAmxSide) * kTermBytes;
    shapes.num_rows[i] = i >= kWeightsRegister ? num_terms : kAmxSide;
  }
  return shapes;
}

// Multiplies up to kHalves * kAmxSide rows by one panel, into `sums`, which is [row][kPanelWidth].
// A register is always loaded whole. Its spare rows hold whatever follows, and their sums are
// ignored.
template <class Registers, int kHalves>
HWY_INLINE void MultiplyAmxTile(const TileWork& work, int num_rows) {
  constexpr int kRowBytes = kAmxSide * kTermBytes, kStride = PairPanels::kTermBytes;
  Registers::template Zero<kSumsRegister>();
  Registers::template Zero<kSumsRegister + 1>();
  Registers::template Zero<kSumsRegister + 2>();
  Registers::template Zero<kSumsRegister + 3>();
  const float* x = work.x;
  const std::byte* weights = work.weights;
  uintptr_t prefetch = work.prefetch;
  for (int step = 0; step < work.num_steps; ++step) {
    for (int i = 0; i < work.prefetch_stride; i += kCacheLineBytes) Prefetch<1>(prefetch + i);
    Registers::template Load<kWeightsRegister>(weights, kStride);
    Registers::template Load<kWeightsRegister + 1>(weights + kRowBytes, kStride);
    Registers::template Load<kInputsRegister>(x, kRowBytes);
    Registers::template MultiplyBf16<kSumsRegister, kInputsRegister, kWeightsRegister>();
    Registers::template MultiplyBf16<kSumsRegister + 1, kInputsRegister, kWeightsRegister + 1>();
    if constexpr (kHalves == 2) {
      Registers::template Load<kInputsRegister + 1>(x + kAmxSide * kAmxSide, kRowBytes);
      Registers::template MultiplyBf16<kSumsRegister + 2, kInputsRegister + 1, kWeightsRegister>();
      Registers::template MultiplyBf16<kSumsRegister + 3, kInputsRegister + 1,
                                       kWeightsRegister + 1>();
    }
    x += num_rows * kAmxSide;
    weights += kAmxSide * kStride;
    prefetch += work.prefetch_stride;
  }
  Registers::template Store<kSumsRegister>(work.sums, kStride);
  Registers::template Store<kSumsRegister + 1>(work.sums + kAmxSide, kStride);
  if constexpr (kHalves == 2) {
    float* const lower = work.sums + kAmxSide * kPanelWidth;
    Registers::template Store<kSumsRegister + 2>(lower, kStride);
    Registers::template Store<kSumsRegister + 3>(lower + kAmxSide, kStride);
  }
}

// Multiply() for a table whose product_form is kBf16Amx. Each tile of rows prefetches its share of
// the next panel.
template <class Registers>
void MultiplyWithAmx(const MatMulTask& task) {
  if (task.form != InputForm::kBf16Amx) return Multiply(task);
  const Registers registers(ShapesFor(kAmxSide));
  const int64_t panel_bytes = int64_t{task.depth} * PairPanels::kTermBytes;
  HWY_ALIGN float sums[2 * kAmxSide * kPanelWidth];
  for (int panel = task.panels.begin; panel < task.panels.end; ++panel) {
    const std::byte* const weights = task.weights + panel * panel_bytes;
    TileWork work = {
        .weights = weights,
        .num_steps = task.depth / kAmxSide,
        .prefetch = AddressOf(weights) + panel_bytes,
        .prefetch_stride = DivideUp(kAmxSide * PairPanels::kTermBytes, task.tiles.size()),
        .sums = sums};
    for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
      const Range rows = task.tile_rows[tile];
      work.x = task.x + int64_t{rows.begin} * task.depth;
      rows.size() > kAmxSide ? MultiplyAmxTile<Registers, 2>(work, rows.size())
                             : MultiplyAmxTile<Registers, 1>(work, rows.size());
      WriteOutputs<kPanelWidth>(task.output, rows, panel * kPanelWidth, sums);
      work.prefetch += work.num_steps * work.prefetch_stride;
    }
  }
}

// The MatrixUnit of PanelPairs. It takes whole tiles of kAmxSide rows, and multiplies each tile
// while the vector units scale the one before. It leaves blocks of two groups to VNNI.
template <class Registers>
class AmxBytes {
 public:
  AmxBytes() : registers_(ShapesFor(kBlockQuads)) {}

  template <class Dot, class Scales>
  HWY_INLINE int AddFirstRows(const Dot& dot, const Scales& scales,
                              const typename Dot::Input* inputs, int num_rows, float* sums) const {
    constexpr int kStride = kPairWidth * kTermBytes;
    const int num_taken = RoundDown(num_rows, kAmxSide);
    if (num_taken == 0 || Dot::Kind::kGroups > 1) return 0;
    HWY_ALIGN int32_t weights[kBlockQuads * kPairWidth], totals[kAmxSide * kPairWidth];
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kBlockQuads; ++i) {
      hn::Store(dot.Weights(i / 2, i % 2), kInts, weights + i * kLanes);
    }
    Registers::template Load<kWeightsRegister>(weights, kStride);
    Registers::template Load<kWeightsRegister + 1>(weights + kLanes, kStride);

    IssueProducts(inputs);
    for (int first = 0; first < num_taken; first += kAmxSide) {
      Registers::template Store<kSumsRegister>(totals, kStride);
      Registers::template Store<kSumsRegister + 1>(totals + kLanes, kStride);
      if (first + kAmxSide < num_taken) IssueProducts(inputs + first + kAmxSide);
      KVRELAY_UNROLL
      for (int i = 0; i < 2 * kAmxSide; ++i) {
        const auto& input = inputs[first + i / 2];
        const Ints total =
            hn::Add(hn::Load(kInts, totals + i * kLanes), dot.Start(0, i % 2, input));
        AddGroup<Dot>(Dot::Finish(total, 0, input), scales, 0, i % 2, input,
                      sums + first * kPairWidth + i * kLanes);
      }
    }
    return num_taken;
  }

 private:
  template <class Input>
  static HWY_INLINE void IssueProducts(const Input* inputs) {
    Registers::template Zero<kSumsRegister>();
    Registers::template Zero<kSumsRegister + 1>();
    Registers::template Load<kInputsRegister>(inputs->elements, sizeof *inputs);
    Registers::template MultiplyBytes<kSumsRegister, kInputsRegister, kWeightsRegister>();
    Registers::template MultiplyBytes<kSumsRegister + 1, kInputsRegister, kWeightsRegister + 1>();
  }

  const Registers registers_;
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
