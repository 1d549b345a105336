// The ops that work within one row: norms, activations, scalings and RoPE.
#pragma once

#include <cmath>

#include "kernels/backend.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline float MeanOf(const float* x, int size) {
  Vec sum = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) sum = hn::Add(sum, LoadUpTo(x + i, size - i));
  return SumOf(sum) / static_cast<float>(size);
}

inline void Normalize(const Norm& norm, const float* x, float* out) {
  const int size = norm.size;
  const Vec mean = Splat(norm.kind == NormKind::kLayer ? MeanOf(x, size) : 0);
  Vec squares = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) {
    Vec centred = hn::Sub(LoadUpTo(x + i, size - i), mean);
    if (size - i < kLanes) centred = hn::IfThenElseZero(hn::FirstN(kFloats, size - i), centred);
    squares = hn::MulAdd(centred, centred, squares);
  }
  const Vec scale = Splat(1 / std::sqrt(SumOf(squares) / static_cast<float>(size) + norm.epsilon));
  for (int i = 0; i < size; i += kLanes) {
    const Vec unit = hn::Mul(hn::Sub(LoadUpTo(x + i, size - i), mean), scale);
    Vec result = hn::Mul(unit, LoadUpTo(norm.weight + i, size - i));
    if (norm.bias != nullptr) result = hn::Add(result, LoadUpTo(norm.bias + i, size - i));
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

inline void Rotate(const float* turns, int half, float* head) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = LoadUpTo(turns + i, count);
    const Vec sine = LoadUpTo(turns + half + i, count);
    const Vec x = LoadUpTo(head + i, count);
    const Vec y = LoadUpTo(head + half + i, count);
    StoreUpTo(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), head + i, count);
    StoreUpTo(hn::MulAdd(x, sine, hn::Mul(y, cosine)), head + half + i, count);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
