// The product with quantised weights. An output is the sum over its blocks in order, from zero, of
// an exact integer times the product of two scales, one multiply-add each; then its bias; then its
// old value.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/simd/integer_dots.h"
#include "kernels/cpu/simd/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// Half of the registers hold sums.
inline constexpr int kQuantizedTileRows = HWY_MIN(8, kNumRegisters / 2 / kBlockVectors);
inline constexpr int kQuantizedPrefetchBytes = 1024;

template <class Dot>
HWY_INLINE void RoundBlock(const float* x, int count, typename Dot::Input& input) {
  constexpr int kVectors = kBlockInputs / kLanes;
  float padded[kBlockInputs];
  if (count < kBlockInputs) {
    std::fill(std::copy_n(x, count, padded), padded + kBlockInputs, 0.0F);
    x = padded;
  }
  // Compared as integers, NaN is the largest magnitude, and so reaches the scale and the result.
  Ints magnitudes = hn::Zero(kInts);
  KVRELAY_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(Load(x + v * kLanes))));
  }
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, magnitudes)));
  const Vec factor = Splat(InputFactor(largest));
  // Adding this rounds to nearest even, and leaves the integer in the lowest bits.
  const Vec rounder = Splat(0x1.8p23F);
  HWY_ALIGN int32_t integers[kBlockInputs];
  KVRELAY_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints bits = hn::BitCast(kInts, hn::Add(hn::Mul(Load(x + v * kLanes), factor), rounder));
    hn::Store(hn::ShiftRight<24>(hn::ShiftLeft<24>(bits)), kInts, integers + v * kLanes);
  }
  Dot::Prepare(integers, input);
  input.scale = largest / 127;
}

template <class Dot>
void RoundRowsAs(Rows x, Range rows, std::byte* inputs) {
  auto* const blocks = reinterpret_cast<typename Dot::Input*>(inputs);
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int col = 0, block = 0; col < x.num_cols; col += kBlockInputs, ++block) {
      RoundBlock<Dot>(x.row(row) + col, x.num_cols - col,
                      blocks[int64_t{block} * x.num_rows + row]);
    }
  }
}

// The scales of one block in each of kPanels panels.
template <int kPanels = 1>
struct BlockScales {
  static constexpr int kVectors = kPanels * kBlockVectors;

  HWY_INLINE explicit BlockScales(const std::byte* block, int64_t panel_stride = 0) {
    KVRELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = LoadWidened<DType::kF16>(block + v / kBlockVectors * panel_stride +
                                            v % kBlockVectors * kLanes * SizeOf(DType::kF16));
    }
  }

  Vec vectors[kVectors];
};

// A method may bring a multiply-add of its own.
template <class Dot = void>
HWY_INLINE void AddScaled(Ints totals, Vec weight_scales, float input_scale, float* sums) {
  const Vec scales = hn::Mul(weight_scales, Splat(input_scale));
  if constexpr (requires { &Dot::MulAdd; }) {
    Store(Dot::MulAdd(hn::ConvertTo(kFloats, totals), scales, Load(sums)), sums);
  } else {
    Store(hn::MulAdd(hn::ConvertTo(kFloats, totals), scales, Load(sums)), sums);
  }
}

// Adds one block's part to `sums`, which is [kRows][kPanels][kBlockOutputs].
template <int kRows, class Dot, int kPanels>
HWY_INLINE void AddBlock(const Dot& dot, const BlockScales<kPanels>& scales,
                         const typename Dot::Input* inputs, float* sums) {
  constexpr int kVectors = BlockScales<kPanels>::kVectors;
  Ints totals[kRows][kVectors];
  KVRELAY_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    totals[r][v] = dot.Start(v, inputs[r]);
  }
  KVRELAY_UNROLL
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    decltype(dot.Weights(0, 0)) weights[kVectors];
    KVRELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = dot.Weights(quad, v);
    KVRELAY_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto x = Dot::Inputs(inputs[r], quad);
      KVRELAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[r][v] = Pinned(Dot::Step(totals[r][v], weights[v], x));
      }
    }
  }
  KVRELAY_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    AddScaled<Dot>(Dot::Finish(totals[r][v], inputs[r]), scales.vectors[v], inputs[r].scale,
                   sums + i * kLanes);
  }
}

// Kept apart from its caller, so that the weights are read from memory and not held in
// registers. A method may bring a loop of its own, AddRows().
template <int kRows, class Dot>
HWY_NOINLINE void AddBlockToTile(const Dot& dot, const BlockScales<>& scales,
                                 const typename Dot::Input* inputs, float* sums) {
  if constexpr (requires { dot.template AddRows<kRows>(scales, inputs, sums); }) {
    dot.template AddRows<kRows>(scales, inputs, sums);
  } else {
    AddBlock<kRows>(dot, scales, inputs, sums);
  }
}

template <int kRows, class Dot>
HWY_INLINE void AddBlockToRows(int num_rows, const Dot& dot, const BlockScales<>& scales,
                               const typename Dot::Input* inputs, float* sums) {
  for (; num_rows >= kRows; num_rows -= kRows, inputs += kRows, sums += kRows * kBlockOutputs) {
    AddBlockToTile<kRows>(dot, scales, inputs, sums);
  }
  if constexpr (kRows > 1) AddBlockToRows<kRows / 2>(num_rows, dot, scales, inputs, sums);
}

inline void WriteBlockOutputs(const QuantizedTask& task, int panel, const float* sums) {
  WriteOutputs<kBlockOutputs>(task.output, task.rows, panel * kBlockOutputs, sums);
}

// Many rows are bound by arithmetic, so each block of weights is unpacked once and used for every
// row.
template <WeightFormat kFormat, class Dot>
void MultiplyManyRows(const QuantizedTask& task) {
  const int num_rows = task.rows.size();
  HWY_ALIGN float sums[kMaxBlockRows * kBlockOutputs];
  const std::byte* block = task.weights.data + task.panels.begin * task.weights.panel_bytes();
  for (int panel = task.panels.begin; panel < task.panels.end; ++panel) {
    std::fill_n(sums, num_rows * kBlockOutputs, 0.0F);
    const auto* inputs =
        reinterpret_cast<const typename Dot::Input*>(task.inputs) + task.rows.begin;
    for (int b = task.weights.num_blocks(); b > 0; --b) {
      Prefetch<BlockBytes(kFormat)>(AddressOf(block) + kQuantizedPrefetchBytes);
      AddBlockToRows<kQuantizedTileRows>(num_rows, Dot(block), BlockScales<>(block), inputs, sums);
      block += BlockBytes(kFormat);
      inputs += task.output.out.num_rows;
    }
    WriteBlockOutputs(task, panel, sums);
  }
}

// Few rows are bound by memory, so the panels are cut into kStreams runs that are read side by
// side.
template <WeightFormat kFormat, class Dot, int kRows, int kStreams = kMaxPanelStreams>
void MultiplyFewRows(const QuantizedTask& task, Range panels) {
  const int run_length = panels.size() / kStreams;
  const int64_t run_bytes = run_length * task.weights.panel_bytes();
  const std::byte* first = task.weights.data + panels.begin * task.weights.panel_bytes();
  for (int panel = panels.begin; panel < panels.begin + run_length; ++panel) {
    HWY_ALIGN float sums[kStreams][kRows * kBlockOutputs] = {};
    const auto* inputs =
        reinterpret_cast<const typename Dot::Input*>(task.inputs) + task.rows.begin;
    for (int b = task.weights.num_blocks(); b > 0; --b) {
#pragma GCC unroll 1
      for (int s = 0; s < kStreams; ++s) {
        const std::byte* block = first + s * run_bytes;
        Prefetch<BlockBytes(kFormat)>(AddressOf(block) + task.streaming.prefetch_bytes);
        AddBlock<kRows>(Dot(block), BlockScales<>(block), inputs, sums[s]);
      }
      first += BlockBytes(kFormat);
      inputs += task.output.out.num_rows;
    }
    for (int s = 0; s < kStreams; ++s) WriteBlockOutputs(task, panel + s * run_length, sums[s]);
  }
  if constexpr (kStreams > 1) {
    MultiplyFewRows<kFormat, Dot, kRows, 1>(task,
                                            {panels.begin + run_length * kStreams, panels.end});
  }
}

template <WeightFormat kFormat, class Dot, int kRows>
void StreamFewRows(const QuantizedTask& task) {
  task.streaming.is_single ? MultiplyFewRows<kFormat, Dot, kRows, 1>(task, task.panels)
                           : MultiplyFewRows<kFormat, Dot, kRows>(task, task.panels);
}

// The method for more than two rows that suits every target.
struct EachPanel {
  template <WeightFormat kFormat, bool kHasDot>
  static void Multiply(const QuantizedTask& task) {
    MultiplyManyRows<kFormat, typename DotsFor<kFormat, kHasDot>::Many>(task);
  }
};

template <WeightFormat kFormat, bool kHasDot, class ManyRows>
void MultiplyQuantizedAs(const QuantizedTask& task) {
  using Dot = typename DotsFor<kFormat, kHasDot>::Few;
  if (task.rows.size() == 1) return StreamFewRows<kFormat, Dot, 1>(task);
  if (task.rows.size() == 2) return StreamFewRows<kFormat, Dot, 2>(task);
  ManyRows::template Multiply<kFormat, kHasDot>(task);
}

template <bool kHasDot>
void RoundRows(WeightFormat format, Rows x, Range rows, std::byte* inputs) {
  if (format == WeightFormat::kInt4) {
    return RoundRowsAs<typename DotsFor<WeightFormat::kInt4, kHasDot>::Few>(x, rows, inputs);
  }
  RoundRowsAs<typename DotsFor<WeightFormat::kInt8, kHasDot>::Few>(x, rows, inputs);
}

template <bool kHasDot, class ManyRows = EachPanel>
void MultiplyQuantized(const QuantizedTask& task) {
  if (task.weights.format == WeightFormat::kInt4) {
    return MultiplyQuantizedAs<WeightFormat::kInt4, kHasDot, ManyRows>(task);
  }
  MultiplyQuantizedAs<WeightFormat::kInt8, kHasDot, ManyRows>(task);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
