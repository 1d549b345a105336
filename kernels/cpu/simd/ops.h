// The CPU's implementation of each op in kernels/ops.h: first the inner loops, which are compiled
// for one instruction set, and then an Execute() for each op, which shares its rows among threads.
#pragma once

#include <cmath>
#include <cstring>
#include <variant>

#include "kernels/cpu/op_context.h"
#include "kernels/cpu/simd/vectors.h"
#include "kernels/ops.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline float MeanOf(const float* x, int size) {
  Vec sum = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) sum = hn::Add(sum, LoadUpTo(x + i, size - i));
  return SumOf(sum) / static_cast<float>(size);
}

inline void Normalize(const NormalizeOp& op, int group, const float* x, float* out) {
  const int size = op.group_size();
  const float *weight = op.WeightOf(group), *bias = op.BiasOf(group);
  const Vec mean = Splat(op.kind == NormKind::kLayer ? MeanOf(x, size) : 0);
  Vec squares = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) {
    Vec centred = hn::Sub(LoadUpTo(x + i, size - i), mean);
    if (size - i < kLanes) centred = hn::IfThenElseZero(hn::FirstN(kFloats, size - i), centred);
    squares = hn::MulAdd(centred, centred, squares);
  }
  const Vec scale = Splat(1 / std::sqrt(SumOf(squares) / static_cast<float>(size) + op.epsilon));
  for (int i = 0; i < size; i += kLanes) {
    const Vec unit = hn::Mul(hn::Sub(LoadUpTo(x + i, size - i), mean), scale);
    Vec result = hn::Mul(unit, LoadUpTo(weight + i, size - i));
    if (bias != nullptr) result = hn::Add(result, LoadUpTo(bias + i, size - i));
    StoreUpTo(result, out + i, size - i);
  }
}

HWY_INLINE Vec Sigmoid(Vec x) {
  const Vec small = ExpOfNonPositive(hn::Neg(hn::Abs(x)));
  const Vec one = Splat(1);
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), small, one), hn::Add(one, small));
}

// Both activations are x * sigmoid(gate), since (1 + tanh u) / 2 = sigmoid(2u).
HWY_INLINE Vec GateOf(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x;
  constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
  return hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(kLinear * 0.044715F), Splat(kLinear)));
}

inline void Activate(Activation activation, float* x, const float* multiplier, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec input = LoadUpTo(x + i, count - i);
    Vec result = hn::Mul(input, Sigmoid(GateOf(activation, input)));
    if (multiplier != nullptr) result = hn::Mul(result, LoadUpTo(multiplier + i, count - i));
    StoreUpTo(result, x + i, count - i);
  }
}

inline void Scale(float factor, const float* x, WriteMode mode, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec input = LoadUpTo(x + i, count - i);
    const Vec result = mode == WriteMode::kAdd
                           ? hn::MulAdd(input, Splat(factor), LoadUpTo(out + i, count - i))
                           : hn::Mul(input, Splat(factor));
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
    StoreUpTo(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), head + i, count);
    StoreUpTo(hn::MulAdd(x, sine, hn::Mul(y, cosine)), head + half + i, count);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// The second argument of ForEach() estimates the cycles of a row: about one for each element.
namespace kvrelay::HWY_NAMESPACE {

inline void Execute(const MatMulOp& op, const CpuOpContext& context) {
  context.matmul.Run(op);
  context.CheckUnchanged(static_cast<const CpuMatrix&>(*op.weights));
}

inline void Execute(const EmbedOp& op, const CpuOpContext& context) {
  const auto& table = static_cast<const CpuMatrix&>(*op.table);
  context.pool.ForEach(static_cast<int>(op.ids.size()), table.num_cols(),
                       [&](int i) { table.ReadRow(op.ids[i], op.mode, op.out.row(i)); });
  context.CheckUnchanged(table);
}

// One thread copies the rows in order, because `out` may overlap `x`.
inline void Execute(const SelectRowsOp& op, const CpuOpContext& /*context*/) {
  for (int i = 0; i < std::ssize(op.indices); ++i) {
    std::memmove(op.out.row(i), op.x.row(op.indices[i]), op.x.num_cols * sizeof(float));
  }
}

inline void Execute(const NormalizeOp& op, const CpuOpContext& context) {
  context.pool.ForEach(op.x.num_rows, op.x.num_cols, [&](int row) {
    for (int group = 0, col = 0; col < op.x.num_cols; ++group, col += op.group_size()) {
      Normalize(op, group, op.x.row(row) + col, op.out.row(row) + col);
    }
  });
}

inline void Execute(const ActivateOp& op, const CpuOpContext& context) {
  context.pool.ForEach(op.x.num_rows, op.x.num_cols, [&](int row) {
    const float* multiplier = op.multiplier.is_absent() ? nullptr : op.multiplier.row(row);
    Activate(op.activation, op.x.row(row), multiplier, op.x.num_cols);
  });
}

inline void Execute(const ScaleOp& op, const CpuOpContext& context) {
  context.pool.ForEach(op.x.num_rows, op.x.num_cols, [&](int row) {
    Scale(op.factor, op.x.row(row), op.mode, op.out.row(row), op.x.num_cols);
  });
}

inline void Execute(const SoftCapOp& op, const CpuOpContext& context) {
  context.pool.ForEach(op.x.num_rows, op.x.num_cols,
                       [&](int row) { SoftCap(op.cap, op.x.row(row), op.x.num_cols); });
}

inline void RunOp(const Op& op, const CpuOpContext& context) {
  std::visit([&](const auto& each) { Execute(each, context); }, op);
}

}  // namespace kvrelay::HWY_NAMESPACE
