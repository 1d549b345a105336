// The matrix product. An output is the sum over its inputs in order, from zero, one multiply-add
// each; then its bias; then its old value.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline constexpr int kPanelWidth = 2 * kLanes;
inline constexpr int kMaxTileRows = kNumRegisters == 32 ? 12 : 6;

// A slice is the part of a panel that stays in the first-level cache while every tile meets it.
inline constexpr int kSliceBytes = 20 << 10;
// Pairs need no widening, and many tiles of them run faster on long slices from the second-level
// cache: their sums seldom leave the registers, and their inputs come in one stream.
inline constexpr int kLongSliceBytes = 128 << 10;
inline constexpr int kMinTilesForLongSlices = 4;
inline constexpr int kInputPrefetchBytes = 1536;
// From this many rows, widening a slice once costs less than widening it in every tile.
inline constexpr int kMinRowsToWiden = 40;

// The weights of one term in several panels, two vectors from each.
template <DType kType, Term kTermOfWeights = Term::kFloat>
struct PanelVectors {
  static constexpr Term kTerm = kTermOfWeights;
  static constexpr int kTermBytes = kPanelWidth * SizeOf(kType);   // in one panel
  static constexpr int kNumMasks = kType == DType::kBF16 ? 1 : 0;  // that Get() holds in registers

  HWY_INLINE Vec Get(int v) const {
    const std::byte* input = first + v / 2 * panel_stride;
    if constexpr (kType == DType::kBF16) {
      const auto pairs = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(input));
      return hn::BitCast(kFloats, v % 2 == 0 ? hn::ShiftLeft<16>(pairs)
                                             : hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
    } else {
      return LoadWidened<kType>(input + v % 2 * kLanes * SizeOf(kType));
    }
  }

  const std::byte* first;
  int64_t panel_stride;
};

using FloatPanels = PanelVectors<DType::kF32>;
// A pair of bf16 weights is loaded like one float.
using PairPanels = PanelVectors<DType::kF32, Term::kPair>;

// One tile of rows by a run of terms.
struct TileWork {
  const float* x;
  const std::byte* weights;
  int64_t panel_stride;  // bytes from one of the tile's panels to the next
  int num_steps;         // of kDepthStep terms
  uintptr_t prefetch;    // the weights to ask for in the first step
  int prefetch_stride;   // bytes that they advance in each step
  bool resume;           // whether `sums` holds the sums over earlier terms
  float* sums;           // [row][panel][kPanelWidth]
};

template <class Panels, int kRows, int kPanels, int kPrefetchBytes>
HWY_NOINLINE void MultiplyTile(const TileWork& work) {
  // GCC spills sums from the unrolled step of a large tile, which has little to gain from it.
  constexpr bool kUnroll = RegistersOfTile(kRows, 2 * kPanels) <= (Panels::kNumMasks > 0 ? 12 : 15);
  Tile<kRows, 2 * kPanels, Panels::kTerm> tile;
  if (work.resume) tile.LoadFrom(work.sums, kPanels * kPanelWidth);
  const float* x = work.x;
  Panels weights = {work.weights, work.panel_stride};
  uintptr_t prefetch = work.prefetch;
  for (int step = work.num_steps; step > 0; --step) {
    KVRELAY_UNROLL
    for (int p = 0; p < kPanels; ++p) Prefetch<kPrefetchBytes>(prefetch + p * work.panel_stride);
    if constexpr (Panels::kTerm == Term::kPair && kRows > kMaxTileRows / 2) {
      Prefetch<kRows * kDepthStep * sizeof(float)>(AddressOf(x) + kInputPrefetchBytes);
    }
    if constexpr (kUnroll) {
      KVRELAY_UNROLL
      for (int k = 0; k < kDepthStep; ++k, weights.first += Panels::kTermBytes) {
        tile.template Step<kDepthStep>(x + k, weights);
      }
    } else {
#pragma GCC unroll 1
      for (int k = 0; k < kDepthStep; ++k, weights.first += Panels::kTermBytes) {
        tile.template Step<kDepthStep>(x + k, weights);
      }
    }
    x += kRows * kDepthStep;
    prefetch += work.prefetch_stride;
  }
  tile.StoreTo(work.sums, kPanels * kPanelWidth);
}

// MultiplyTile() on one panel, for a number of rows known only at run time.
template <class Panels, int kPrefetchBytes, int kRows = kMaxTileRows>
HWY_INLINE void MultiplyRows(int num_rows, const TileWork& work) {
  if (num_rows == kRows) return MultiplyTile<Panels, kRows, 1, kPrefetchBytes>(work);
  if constexpr (kRows > 1) MultiplyRows<Panels, kPrefetchBytes, kRows - 1>(num_rows, work);
}

// Writes `sums`, which is [row][sums_stride], to kWidth columns, or to as many as are left.
template <int kWidth>
HWY_INLINE void WriteOutputs(const ProductOutput& output, Range rows, int first_col,
                             const float* sums, int sums_stride = kWidth) {
  const int count = output.out.num_cols - first_col;
  const int64_t stride = output.out.stride;
  const float* const bias = output.bias;
  const bool adds = output.mode == WriteMode::kAdd;
  float* out = output.out.row(rows.begin) + first_col;
  for (int r = rows.size(); r > 0; --r, out += stride, sums += sums_stride) {
    KVRELAY_UNROLL
    for (int i = 0; i < kWidth; i += kLanes) {
      if (HWY_UNLIKELY(i >= count)) break;
      Vec result = Load(sums + i);
      if (bias != nullptr) result = hn::Add(result, LoadUpTo(bias + first_col + i, count - i));
      if (adds) result = hn::Add(result, LoadUpTo(out + i, count - i));
      StoreUpTo(result, out + i, count - i);
    }
  }
}

// Rows of the output are far apart, and would evict each other from the first-level cache.
template <int kWidth>
HWY_INLINE void PrefetchOutputs(const ProductOutput& output, Range rows, int first_col) {
  for (int row = rows.begin; row < rows.end; ++row) {
    Prefetch<kWidth * sizeof(float), CacheLevel::kSecond>(
        AddressOf(output.out.row(row) + first_col));
  }
}

// A single tile reads each weight once, so it is bound by memory. The panels are cut into kStreams
// runs that are read side by side; the few left over follow in fewer streams.
template <class Panels, int kRows, int kStreams>
void StreamPanels(const MatMulTask& task, Range panels) {
  constexpr int kStepBytes = kDepthStep * Panels::kTermBytes;
  const Range rows = task.tile_rows[task.tiles.begin];
  const int64_t panel_bytes = int64_t{task.depth} * Panels::kTermBytes;
  const int run_length = panels.size() / kStreams;
  HWY_ALIGN float sums[kRows * kStreams * kPanelWidth];
  for (int panel = panels.begin; panel < panels.begin + run_length; ++panel) {
    const std::byte* weights = task.weights + panel * panel_bytes;
    MultiplyTile<Panels, kRows, kStreams, kStepBytes>({
        .x = task.x + int64_t{rows.begin} * task.depth,
        .weights = weights,
        .panel_stride = run_length * panel_bytes,
        .num_steps = task.depth / kDepthStep,
        .prefetch = AddressOf(weights) + task.streaming.prefetch_bytes,
        .prefetch_stride = kStepBytes,
        .resume = false,
        .sums = sums,
    });
    for (int s = 0; s < kStreams; ++s) {
      WriteOutputs<kPanelWidth>(task.output, rows, (panel + s * run_length) * kPanelWidth,
                                sums + s * kPanelWidth, kStreams * kPanelWidth);
    }
  }
  if constexpr (kStreams > 1) {
    StreamPanels<Panels, kRows, 1>(task, {panels.begin + run_length * kStreams, panels.end});
  }
}

template <class Panels, int kRows = kMaxTileRows>
HWY_INLINE void StreamRows(int num_rows, const MatMulTask& task) {
  constexpr int kStreams = kRows <= kMaxStreamedRows
                               ? WidestTile(kRows, 2 * kMaxPanelStreams, Panels::kNumMasks) / 2
                               : 1;
  if (num_rows == kRows) {
    return task.streaming.is_single ? StreamPanels<Panels, kRows, 1>(task, task.panels)
                                    : StreamPanels<Panels, kRows, kStreams>(task, task.panels);
  }
  if constexpr (kRows > 1) StreamRows<Panels, kRows - 1>(num_rows, task);
}

template <class Panels>
void WidenSlice(const std::byte* slice, int num_inputs, float* wide) {
  for (int k = 0; k < num_inputs; ++k, slice += Panels::kTermBytes, wide += kPanelWidth) {
    const Panels weights = {slice, 0};
    const Vec low = weights.Get(0);
    const Vec high = weights.Get(1);
    Store(low, wide);
    Store(high, wide + kLanes);
  }
}

// With several tiles, the product is bound by arithmetic. Each slice meets every tile, and each
// tile prefetches its share of the slice that follows in memory. Sums wait in memory between
// slices, unrounded.
template <class Panels, bool kWiden>
void MultiplySlices(const MatMulTask& task) {
  using TilePanels = std::conditional_t<kWiden, FloatPanels, Panels>;
  constexpr int kStepBytes = kDepthStep * Panels::kTermBytes;
  constexpr int kPrefetchBytes = kWiden ? kCacheLineBytes : kStepBytes / 2;
  HWY_ALIGN float sums[kMaxBlockRows * kPanelWidth];
  HWY_ALIGN float wide[kWiden ? kSliceBytes / sizeof(float) : 1];

  const bool is_long = Panels::kTerm == Term::kPair && task.tiles.size() >= kMinTilesForLongSlices;
  const EvenSplit slices =
      EvenSplit::AtMost(task.depth / kDepthStep, (is_long ? kLongSliceBytes : kSliceBytes) /
                                                     (kDepthStep * TilePanels::kTermBytes));
  const int prefetch_stride = DivideUp(kStepBytes, task.tiles.size());
  const std::byte* slice =
      task.weights + int64_t{task.depth} * Panels::kTermBytes * task.panels.begin;
  for (int panel = task.panels.begin; panel < task.panels.end; ++panel) {
    for (int s = 0; s < slices.num_parts(); ++s) {
      const Range steps = slices[s];
      const bool is_last = s + 1 == slices.num_parts();
      if constexpr (kWiden) WidenSlice<Panels>(slice, steps.size() * kDepthStep, wide);
      TileWork work = {.weights = kWiden ? reinterpret_cast<const std::byte*>(wide) : slice,
                       .num_steps = steps.size(),
                       .prefetch = AddressOf(slice) + steps.size() * kStepBytes,
                       .prefetch_stride = prefetch_stride,
                       .resume = s > 0,
                       .sums = sums};
      for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
        const Range rows = task.tile_rows[tile];
        if (is_last) PrefetchOutputs<kPanelWidth>(task.output, rows, panel * kPanelWidth);
        work.x = task.x + int64_t{rows.begin} * task.depth + steps.begin * kDepthStep * rows.size();
        MultiplyRows<TilePanels, kPrefetchBytes>(rows.size(), work);
        if (is_last) WriteOutputs<kPanelWidth>(task.output, rows, panel * kPanelWidth, work.sums);
        work.prefetch += steps.size() * prefetch_stride;
        work.sums += rows.size() * kPanelWidth;
      }
      slice += steps.size() * kStepBytes;
    }
  }
}

template <class Panels>
void MultiplyAs(const MatMulTask& task) {
  const int num_rows =
      task.tile_rows.begin(task.tiles.end) - task.tile_rows.begin(task.tiles.begin);
  if (task.tiles.size() == 1) return StreamRows<Panels>(num_rows, task);
  if constexpr (Panels::kTermBytes < FloatPanels::kTermBytes) {
    if (num_rows >= kMinRowsToWiden) return MultiplySlices<Panels, true>(task);
  }
  MultiplySlices<Panels, false>(task);
}

inline void Multiply(const MatMulTask& task) {
  switch (task.dtype) {
    case DType::kF32:
      return MultiplyAs<PanelVectors<DType::kF32>>(task);
    case DType::kF16:
      return MultiplyAs<PanelVectors<DType::kF16>>(task);
    case DType::kBF16:
      return MultiplyAs<PanelVectors<DType::kBF16>>(task);
    case DType::kInt8:  // Only KV has these types.
    case DType::kFp8:
      __builtin_trap();
  }
}

// Multiply() for a table whose product_form is kBf16Pairs. It is a template so that targets which
// cannot multiply pairs never compile it.
template <class Pairs = PairPanels>
void MultiplyWithPairs(const MatMulTask& task) {
  task.form == InputForm::kBf16Pairs ? MultiplyAs<Pairs>(task) : Multiply(task);
}

template <InputForm kForm>
void PackTileAs(Rows x, int depth, float* tile) {
  constexpr int kStep = DepthStepOf(kForm);
  const int64_t step_stride = int64_t{x.num_rows} * kStep;
  for (int r = 0; r < x.num_rows; ++r) {
    float* next = tile + r * kStep;
    for (int term = 0; term < depth; term += kLanes) {
      const int col = term * InputsPerTerm(kForm);
      // Each row prefetches its share of the next tile.
      Prefetch<1>(AddressOf(tile + int64_t{x.num_rows + r} * depth + term));
      HWY_ALIGN float terms[kLanes];
      Store(LoadTerms<kForm>(x.row(r) + col, x.num_cols - col, Splat(1)), terms);
      KVRELAY_UNROLL
      for (int i = 0; i < kLanes; i += kStep, next += step_stride) {
        if (HWY_UNLIKELY(term + i == depth)) break;
        std::memcpy(next, terms + i, kStep * sizeof(float));
      }
    }
  }
}

template <InputForm kProductForm>
void PackTile(InputForm form, Rows x, int depth, float* tile) {
  if (form == kProductForm) return PackTileAs<kProductForm>(x, depth, tile);
  PackTileAs<InputForm::kF32>(x, depth, tile);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
