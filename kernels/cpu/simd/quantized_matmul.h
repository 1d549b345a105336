// The product with quantised weights. An output starts from zero and takes its groups in order.
// Each adds the total of its levels times its inputs' integers, times the product of the two
// scales, in one multiply-add; and then its min times the sum of its inputs, in another. The bias
// follows, and then the output's old value.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/simd/block_dots.h"
#include "kernels/cpu/simd/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// Half of the registers hold sums.
inline constexpr int kQuantizedTileRows = HWY_MIN(8, kNumRegisters / 2 / kBlockVectors);
inline constexpr int kQuantizedPrefetchBytes = 1024;

// Rounds the inputs of the block that starts at the stored column `first`, and returns their scale.
HWY_INLINE float RoundBlock(const QuantizedMatrix& weights, const float* row, int first,
                            int32_t* integers) {
  constexpr int kVectors = kBlockInputs / kLanes;
  const float* x = row + first;
  float gathered[kBlockInputs];
  if (first + kBlockInputs > weights.num_cols || !weights.input_order.empty()) {
    for (int k = 0; k < kBlockInputs; ++k) {
      gathered[k] = first + k < weights.num_cols ? row[weights.InputOf(first + k)] : 0;
    }
    x = gathered;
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
  KVRELAY_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints bits = hn::BitCast(kInts, hn::Add(hn::Mul(Load(x + v * kLanes), factor), rounder));
    hn::Store(hn::ShiftRight<24>(hn::ShiftLeft<24>(bits)), kInts, integers + v * kLanes);
  }
  return largest / 127;
}

template <bool kHasDot>
struct RowRounder {
  template <class Kind>
  static void Run(const QuantizedMatrix& weights, Rows x, Range rows, std::byte* inputs) {
    using Dot = typename DotsFor<Kind, kHasDot>::Few;
    using Input = typename Dot::Input;
    static_assert(sizeof(Input) <= InputBlockBytes(Kind::kCodes));
    for (int row = rows.begin; row < rows.end; ++row) {
      Input* input = reinterpret_cast<Input*>(inputs) + row;
      for (int col = 0; col < weights.num_cols; col += kBlockInputs, input += x.num_rows) {
        HWY_ALIGN int32_t integers[kBlockInputs];
        const float scale = input->scale() = RoundBlock(weights, x.row(row), col, integers);
        Dot::Prepare(integers, *input);
        for (int group = 0; Kind::kHasOffsets && group < Kind::kGroups; ++group) {
          const int32_t sum = SumOf<Input::kGroupInputs>(integers + group * Input::kGroupInputs);
          input->sum(group) = scale * static_cast<float>(sum);
        }
      }
    }
  }
};

// Adds the part of one group to vector v of a row's sums. A method may bring a multiply-add of its
// own.
template <class Dot, class Scales>
HWY_INLINE void AddGroup(Vec total, const Scales& scales, int group, int v,
                         const typename Dot::Input& input, float* sums) {
  const Vec scale = hn::Mul(scales.scales[group][v], Splat(input.scale()));
  Vec sum = Load(sums);
  if constexpr (requires { &Dot::MulAdd; }) {
    sum = Dot::MulAdd(total, scale, sum);
  } else {
    sum = hn::MulAdd(total, scale, sum);
  }
  if constexpr (Dot::Kind::kHasOffsets) {
    sum = hn::MulAdd(scales.mins[group][v], Splat(input.sum(group)), sum);
  }
  Store(sum, sums);
}

// Takes the totals of kRows rows through one run of steps.
template <int kRows, int kVectors, class Dot, class Total>
HWY_INLINE void AddRun(const Dot& dot, int first_step, const typename Dot::Input* inputs,
                       Total* totals) {
  Total partials[kRows * kVectors];
  KVRELAY_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) partials[i] = Dot::BeginRun(totals[i]);
  KVRELAY_UNROLL
  for (int i = 0; i < Dot::kRunSteps; ++i) {
    decltype(dot.Weights(0, 0)) weights[kVectors];
    KVRELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = dot.Weights(first_step + i, v);
    KVRELAY_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto x = Dot::Inputs(inputs[r], first_step + i);
      KVRELAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        partials[r * kVectors + v] = Pinned(Dot::Step(partials[r * kVectors + v], weights[v], x));
      }
    }
  }
  KVRELAY_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) totals[i] = Dot::EndRun(totals[i], partials[i]);
}

// Adds one block's part to `sums`, which is [kRows][panel][kBlockOutputs].
template <int kRows, class Dot, class Scales>
HWY_INLINE void AddBlock(const Dot& dot, const Scales& scales, const typename Dot::Input* inputs,
                         float* sums) {
  constexpr int kVectors = Scales::kVectors, kGroupSteps = Dot::kSteps / Dot::Kind::kGroups;
  KVRELAY_UNROLL
  for (int group = 0; group < Dot::Kind::kGroups; ++group) {
    decltype(dot.Start(0, 0, *inputs)) totals[kRows * kVectors];
    KVRELAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      totals[i] = dot.Start(group, i % kVectors, inputs[i / kVectors]);
    }
    KVRELAY_UNROLL
    for (int step = 0; step < kGroupSteps; step += Dot::kRunSteps) {
      AddRun<kRows, kVectors>(dot, group * kGroupSteps + step, inputs, totals);
    }
    KVRELAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const typename Dot::Input& input = inputs[i / kVectors];
      AddGroup<Dot>(Dot::Finish(totals[i], group, input), scales, group, i % kVectors, input,
                    sums + i * kLanes);
    }
  }
}

// Kept apart from its caller, so that the weights are read from memory and not held in
// registers. A method may bring a loop of its own, AddRows().
template <int kRows, class Dot, class Scales>
HWY_NOINLINE void AddBlockToTile(const Dot& dot, const Scales& scales,
                                 const typename Dot::Input* inputs, float* sums) {
  if constexpr (requires { dot.template AddRows<kRows>(scales, inputs, sums); }) {
    dot.template AddRows<kRows>(scales, inputs, sums);
  } else {
    AddBlock<kRows>(dot, scales, inputs, sums);
  }
}

template <int kRows, class Dot, class Scales>
HWY_INLINE void AddBlockToRows(int num_rows, const Dot& dot, const Scales& scales,
                               const typename Dot::Input* inputs, float* sums) {
  for (; num_rows >= kRows; num_rows -= kRows, inputs += kRows, sums += kRows * kBlockOutputs) {
    AddBlockToTile<kRows>(dot, scales, inputs, sums);
  }
  if constexpr (kRows > 1) AddBlockToRows<kRows / 2>(num_rows, dot, scales, inputs, sums);
}

inline void WriteBlockOutputs(const QuantizedTask& task, int panel, const float* sums) {
  WriteOutputs<kBlockOutputs>(task.output, task.rows, panel * kBlockOutputs, sums);
}

// The task's rows of one block of inputs.
template <class Dot>
HWY_INLINE const typename Dot::Input* InputsOf(const QuantizedTask& task, int block) {
  return reinterpret_cast<const typename Dot::Input*>(task.inputs) +
         int64_t{block} * task.output.out.num_rows + task.rows.begin;
}

// Many rows are bound by arithmetic, so each block of weights is unpacked once and used for every
// row.
template <class Dot>
void MultiplyManyRows(const QuantizedTask& task) {
  using Kind = typename Dot::Kind;
  const int num_rows = task.rows.size(), num_blocks = task.weights.num_blocks();
  SuperblockReader<Kind> reader(task.weights.encoding);
  HWY_ALIGN float sums[kMaxBlockRows * kBlockOutputs];
  const std::byte* next = task.weights.data + task.panels.begin * task.weights.panel_bytes();
  for (int panel = task.panels.begin; panel < task.panels.end; ++panel) {
    std::fill_n(sums, num_rows * kBlockOutputs, 0.0F);
    for (int first = 0; first < num_blocks; first += reader.superblock_size()) {
      const int count = reader.SizeFrom(first, num_blocks);
      reader.Read(next, kQuantizedPrefetchBytes);
      for (int b = 0; b < count; ++b) {
        AddBlockToRows<kQuantizedTileRows>(num_rows, Dot(reader.Visit(b)),
                                           BlockScales<Kind>(&reader, b),
                                           InputsOf<Dot>(task, first + b), sums);
      }
      next = reader.End(count);
    }
    WriteBlockOutputs(task, panel, sums);
  }
}

// Few rows are bound by memory, so the panels are cut into `num_streams` equal runs that are read
// side by side.
template <class Dot, int kRows>
HWY_NOINLINE void StreamPanelRuns(const QuantizedTask& task, Range panels, int num_streams) {
  using Kind = typename Dot::Kind;
  const int run_length = panels.size() / num_streams, num_blocks = task.weights.num_blocks();
  const int64_t run_bytes = run_length * task.weights.panel_bytes();
  SuperblockReader<Kind> reader(task.weights.encoding);
  const std::byte* next = task.weights.data + panels.begin * task.weights.panel_bytes();
  for (int panel = panels.begin; panel < panels.begin + run_length; ++panel) {
    HWY_ALIGN float sums[kMaxPanelStreams][kRows * kBlockOutputs] = {};
    for (int first = 0; first < num_blocks; first += reader.superblock_size()) {
      const int count = reader.SizeFrom(first, num_blocks);
      for (int s = num_streams - 1; s >= 0; --s) {
        reader.Read(next + s * run_bytes, task.streaming.prefetch_bytes);
        for (int b = 0; b < count; ++b) {
          AddBlock<kRows>(Dot(reader.Visit(b)), BlockScales<Kind>(&reader, b),
                          InputsOf<Dot>(task, first + b), sums[s]);
        }
      }
      next = reader.End(count);
    }
    for (int s = 0; s < num_streams; ++s) WriteBlockOutputs(task, panel + s * run_length, sums[s]);
  }
}

template <class Dot, int kRows>
void MultiplyFewRows(const QuantizedTask& task) {
  const int num_streams = task.streaming.is_single ? 1 : kMaxPanelStreams;
  const int rest = task.panels.end - task.panels.size() % num_streams;
  StreamPanelRuns<Dot, kRows>(task, {task.panels.begin, rest}, num_streams);
  StreamPanelRuns<Dot, kRows>(task, {rest, task.panels.end}, 1);
}

// The method for more than two rows that suits every target.
struct EachPanel {
  template <class Kind, bool kHasDot>
  static void Multiply(const QuantizedTask& task) {
    MultiplyManyRows<typename DotsFor<Kind, kHasDot>::Many>(task);
  }
};

template <bool kHasDot, class ManyRows>
struct QuantizedMultiplier {
  template <class Kind>
  static void Run(const QuantizedTask& task) {
    using Dot = typename DotsFor<Kind, kHasDot>::Few;
    if (task.rows.size() == 1) return MultiplyFewRows<Dot, 1>(task);
    if (task.rows.size() == 2) return MultiplyFewRows<Dot, 2>(task);
    // The other methods for many rows are all built on instructions for bytes.
    using Method = std::conditional_t<Kind::kCodes == Codes::kFp8, EachPanel, ManyRows>;
    Method::template Multiply<Kind, kHasDot>(task);
  }
};

template <bool kHasDot>
void RoundRows(const QuantizedMatrix& weights, Rows x, Range rows, std::byte* inputs) {
  WithBlockKind<RowRounder<kHasDot>>(weights.encoding, weights, x, rows, inputs);
}

template <bool kHasDot, class ManyRows = EachPanel>
void MultiplyQuantized(const QuantizedTask& task) {
  WithBlockKind<QuantizedMultiplier<kHasDot, ManyRows>>(task.weights.encoding, task);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
