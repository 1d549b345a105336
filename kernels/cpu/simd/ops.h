// The CPU's implementation of each op in kernels/ops.h: first the inner loops, which are compiled
// for one instruction set, and then the calls to them. An op whose rows are independent needs only
// an ExecuteRow(). Any other has an Execute(), which shares its work among threads.
#pragma once

#include <cmath>
#include <cstring>
#include <variant>

#include "kernels/cpu/op_context.h"
#include "kernels/cpu/simd/math.h"
#include "kernels/f16_range.h"
#include "kernels/ops.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// The mean of x[i] - centre, or of its square.
template <bool kSquares>
HWY_INLINE float MeanOf(const float* x, int size, Vec centre) {
  LaneSums sums;
  for (int first = 0; first < size; first += kSumLanes) {
    KVRELAY_UNROLL
    for (int lane = 0; lane < kSumLanes; lane += kLanes) {
      const int count = size - first - lane;
      if (count <= 0) break;
      PrefetchAhead(x + first + lane);
      Vec term = hn::Sub(LoadUpTo(x + first + lane, count), centre);
      if (count < kLanes) term = hn::IfThenElseZero(hn::FirstN(kFloats, count), term);
      sums.Add(lane, kSquares ? hn::Mul(term, term) : term);
    }
  }
  return sums.Total() / static_cast<float>(size);
}

inline void Normalize(const NormalizeOp& op, int group, const float* x, float* out) {
  const int size = op.group_size();
  const float *weight = op.WeightOf(group), *bias = op.BiasOf(group);
  const Vec mean = Splat(op.kind == NormKind::kLayer ? MeanOf<false>(x, size, Splat(0)) : 0);
  const Vec scale = Splat(1 / std::sqrt(MeanOf<true>(x, size, mean) + op.epsilon));
  for (int i = 0; i < size; i += kLanes) {
    PrefetchAhead(out + i);
    const Vec unit = hn::Mul(hn::Sub(LoadUpTo(x + i, size - i), mean), scale);
    Vec result = hn::Mul(unit, LoadUpTo(weight + i, size - i));
    if (bias != nullptr) result = hn::Add(result, LoadUpTo(bias + i, size - i));
    StoreUpTo(result, out + i, size - i);
  }
}

HWY_INLINE Vec Sigmoid(Vec x) {
  const Vec small = Exp2(hn::Mul(hn::Abs(x), Splat(-kLog2OfE)));
  const Vec one = Splat(1);
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), small, one), hn::Add(one, small));
}

// SiLU and GELU are both x * sigmoid(gate), since (1 + tanh u) / 2 = sigmoid(2u).
HWY_INLINE Vec GateOf(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x;
  constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
  constexpr float kSeries[] = {kLinear, kLinear * 0.044715F};
  return hn::Mul(x, Polynomial(hn::Mul(x, x), kSeries));
}

// Unlike Min() and Max(), these comparisons keep a NaN on every target.
inline void ActivateClamped(float* x, const float* multiplier, int count) {
  const Vec high = Splat(kSwigluLimit), low = Splat(-kSwigluLimit);
  for (int i = 0; i < count; i += kLanes) {
    Vec input = LoadUpTo(x + i, count - i);
    input = hn::IfThenElse(hn::Gt(input, high), high, input);
    Vec result = hn::Mul(input, Sigmoid(hn::Mul(input, Splat(kSwigluGain))));
    if (multiplier != nullptr) {
      Vec factor = LoadUpTo(multiplier + i, count - i);
      factor = hn::IfThenElse(hn::Gt(factor, high), high, factor);
      result = hn::Mul(result, hn::Add(hn::IfThenElse(hn::Lt(factor, low), low, factor), Splat(1)));
    }
    StoreUpTo(result, x + i, count - i);
  }
}

inline void Activate(Activation activation, float* x, const float* multiplier, int count) {
  if (activation == Activation::kClampedSwiglu) return ActivateClamped(x, multiplier, count);
  for (int i = 0; i < count; i += kLanes) {
    PrefetchAhead(x + i);
    const Vec input = LoadUpTo(x + i, count - i);
    Vec result = hn::Mul(input, Sigmoid(GateOf(activation, input)));
    if (multiplier != nullptr) {
      PrefetchAhead(multiplier + i);
      result = hn::Mul(result, LoadUpTo(multiplier + i, count - i));
    }
    StoreUpTo(result, x + i, count - i);
  }
}

inline void Gate(float* x, int count, const float* gates, int num_gates) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec gate = num_gates > 1 ? LoadUpTo(gates + i, count - i) : Splat(*gates);
    StoreUpTo(hn::Mul(LoadUpTo(x + i, count - i), Sigmoid(gate)), x + i, count - i);
  }
}

inline void Scale(float factor, const float* x, WriteMode mode, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    Vec result = hn::Mul(LoadUpTo(x + i, count - i), Splat(factor));
    if (mode == WriteMode::kAdd) result = hn::Add(result, LoadUpTo(out + i, count - i));
    StoreUpTo(result, out + i, count - i);
  }
}

inline void SoftCap(float cap, float* x, int count) {
  for (int i = 0; i < count; i += kLanes) {
    StoreUpTo(SoftCapped(LoadUpTo(x + i, count - i), cap), x + i, count - i);
  }
}

// KernelTable::rotate, which attention calls.
inline void Rotate(const float* cos_sin, int half, float* head) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = LoadUpTo(cos_sin + i, count);
    const Vec sine = LoadUpTo(cos_sin + half + i, count);
    const Vec x = LoadUpTo(head + i, count);
    const Vec y = LoadUpTo(head + half + i, count);
    StoreUpTo(hn::Sub(hn::Mul(x, cosine), hn::Mul(y, sine)), head + i, count);
    StoreUpTo(hn::Add(hn::Mul(y, cosine), hn::Mul(x, sine)), head + half + i, count);
  }
}

// KernelTable::narrow_to_f16. Convert() takes over at the first value that does not fit, and does
// all the work on SSSE3, which has no instruction for it.
inline void NarrowToF16(const float* values, int count, std::byte* out) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  auto* const narrow = reinterpret_cast<hwy::float16_t*>(out);
  int i = 0;
  for (; HWY_TARGET != HWY_SSSE3 && i + kLanes <= count; i += kLanes) {
    const Vec value = Load(values + i);
    if (!hn::AllTrue(kFloats, hn::Lt(hn::Abs(value), Splat(kF16Overflow)))) break;
    hn::StoreU(hn::DemoteTo(halves, value), halves, narrow + i);
  }
  Convert(values + i, DType::kF32, narrow + i, DType::kF16, count - i);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace kvrelay::HWY_NAMESPACE {

inline void Execute(const MatMulOp& op, const CpuOpContext& context) {
  context.Multiply(op, /*producer=*/nullptr);
}

inline void Execute(const EmbedOp& op, const CpuOpContext& context) {
  const auto& table = static_cast<const CpuMatrix&>(*op.table);
  context.pool.ForEach(static_cast<int>(op.ids.size()), table.num_cols(),
                       [&](int i) { table.ReadRow(op.IdOf(i), op.mode, op.out.row(i)); });
  context.CheckUnchanged(table);
}

// One thread copies the rows in order, because `out` may overlap `x`.
inline void Execute(const SelectRowsOp& op, const CpuOpContext& /*context*/) {
  for (int i = 0; i < std::ssize(op.indices); ++i) {
    std::memmove(op.out.row(i), op.x.row(op.indices[i]), op.x.num_cols * sizeof(float));
  }
}

inline void ExecuteRow(const NormalizeOp& op, int row) {
  for (int group = 0, col = 0; col < op.x.num_cols; ++group, col += op.group_size()) {
    Normalize(op, group, op.x.row(row) + col, op.out.row(row) + col);
  }
}

inline void ExecuteRow(const ActivateOp& op, int row) {
  const float* multiplier = op.multiplier.is_absent() ? nullptr : op.multiplier.row(row);
  Activate(op.activation, op.x.row(row), multiplier, op.x.num_cols);
}

inline void ExecuteRow(const GateOp& op, int row) {
  Gate(op.x.row(row), op.x.num_cols, op.gates.row(row), op.gates.num_cols);
}

inline void ExecuteRow(const ScaleOp& op, int row) {
  Scale(op.factor, op.x.row(row), op.mode, op.out.row(row), op.x.num_cols);
}

inline void ExecuteRow(const SoftCapOp& op, int row) {
  SoftCap(op.cap, op.x.row(row), op.x.num_cols);
}

template <class SomeOp>
concept RowWise = requires(const SomeOp& op) {
  ExecuteRow(op, 0);
};

// A row takes about one cycle for each element.
template <RowWise SomeOp>
void Execute(const SomeOp& op, const CpuOpContext& context) {
  context.pool.ForEach(op.x.num_rows, op.x.num_cols, [&](int row) { ExecuteRow(op, row); });
}

inline bool RunRows(const Op& op, Range rows) {
  const auto run = [&]<class SomeOp>(const SomeOp& each) {
    if constexpr (RowWise<SomeOp>) {
      for (int row = rows.begin; row < rows.end; ++row) ExecuteRow(each, row);
    }
    return RowWise<SomeOp>;
  };
  return std::visit(run, op);
}

inline void RunOp(const Op& op, const CpuOpContext& context) {
  std::visit([&](const auto& each) { Execute(each, context); }, op);
}

}  // namespace kvrelay::HWY_NAMESPACE
