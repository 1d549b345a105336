// What a Recurrence computes before it touches its matrices: the convolution and the gates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/recurrence_tasks.h"
#include "kernels/cpu/simd/math.h"
#include "kernels/cpu/simd/ops.h"
#include "kernels/recurrence.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline constexpr int kUsualTaps = 4;

// Turns `weights` into `taps`, [num_taps][size]. A decode step does this for every token, so the
// usual number of taps gets vector code.
inline void TransposeTaps(Rows weights, float* taps) {
  const int size = weights.num_rows, num_taps = weights.num_cols;
  const bool is_usual = num_taps == kUsualTaps && weights.stride == kUsualTaps;
  int channel = 0;
  for (; is_usual && channel + kLanes <= size; channel += kLanes) {
    Vec columns[kUsualTaps];
    hn::LoadInterleaved4(kFloats, weights.row(channel), columns[0], columns[1], columns[2],
                         columns[3]);
    KVRELAY_UNROLL
    for (int tap = 0; tap < kUsualTaps; ++tap) Store(columns[tap], taps + tap * size + channel);
  }
  for (; channel < size; ++channel) {
    for (int tap = 0; tap < num_taps; ++tap) taps[tap * size + channel] = weights.row(channel)[tap];
  }
}

// One token's results for `count` channels from `first` on, or for a whole vector of them.
template <class Fma>
HWY_INLINE void ConvolveVector(const float* const* window, const float* taps, int num_taps,
                               int size, int first, int count, float* out) {
  Vec sum = hn::Zero(kFloats);
  for (int tap = 0; tap < num_taps; ++tap) {
    sum = Fma::MulAdd(LoadUpTo(taps + tap * size + first, count),
                      LoadUpTo(window[tap] + first, count), sum);
  }
  StoreUpTo(sum, out + first, count);
}

inline void ScaleToLength(float length, float* x, int size) {
  constexpr float kEpsilon = 1e-6F;
  LaneSums squares;
  for (int first = 0; first < size; first += kSumLanes) {
    KVRELAY_UNROLL
    for (int lane = 0; lane < kSumLanes; lane += kLanes) {
      if (first + lane >= size) break;
      const Vec elements = LoadUpTo(x + first + lane, size - first - lane);
      squares.Add(lane, hn::Mul(elements, elements));
    }
  }
  Scale(length / std::sqrt(squares.Total() + kEpsilon), x, WriteMode::kOverwrite, x, size);
}

// The results of the token whose inputs are last in `task.window`.
template <class Fma>
HWY_INLINE void ConvolveRow(const ConvolutionTask& task, int num_taps, float* out) {
  constexpr int kPrefetchRows = 4;  // A head's inputs are too far apart for the processor to guess.
  const int size = task.inputs.num_cols;
  const float* const* const window = task.window;
  const float* const taps = task.taps;
  const uintptr_t ahead =
      AddressOf(window[num_taps - 1]) + kPrefetchRows * task.inputs.stride * sizeof(float);
  int first = 0;
  for (; first + kLanes <= size; first += kLanes) {
    Prefetch<1>(ahead + first * sizeof(float));
    ConvolveVector<Fma>(window, taps, num_taps, size, first, kLanes, out);
  }
  if (first < size) ConvolveVector<Fma>(window, taps, num_taps, size, first, size - first, out);
  Activate(Activation::kSilu, out, /*multiplier=*/nullptr, size);
  if (task.length != 0) ScaleToLength(task.length, out, size);
}

template <class Fma>
void Convolve(const ConvolutionTask& task) {
  const int size = task.inputs.num_cols, num_past = task.weights.num_cols - 1;
  const float** const window = task.window;  // The inputs of the latest tokens, oldest first.
  TransposeTaps(task.weights, task.taps);
  for (const HostRun& run : task.runs) {
    for (int i = 0; i < num_past; ++i) {
      window[i] = run.from ? run.from + task.state_offset + i * task.state_stride : task.zeros;
    }
    for (int row = run.rows.begin; row < run.rows.end; ++row) {
      window[num_past] = task.inputs.row(row);
      ConvolveRow<Fma>(task, num_past + 1, task.out + int64_t{row} * size);
      std::copy_n(window + 1, num_past, window);
    }
    // Inputs only move towards the oldest row, so a run in place overwrites none before its turn.
    for (int i = 0; i < num_past; ++i) {
      std::memmove(run.to + task.state_offset + i * task.state_stride, window[i],
                   size * sizeof(float));
    }
  }
}

// e^x, but at most 2^126.
HWY_INLINE Vec Exp(Vec x) {
  const Vec exponent = hn::Mul(x, Splat(kLog2OfE)), most = Splat(126);
  return Exp2(hn::IfThenElse(hn::Gt(exponent, most), most, exponent));
}

// log(1 + e^x), as max(x, 0) + log(1 + u) with u = e^-|x|. The second term is 2 atanh(z) with
// z = u / (2 + u), which is at most 1/3, so Taylor's series converges quickly.
HWY_INLINE Vec Softplus(Vec x) {
  constexpr float kSeries[] = {2, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11, 2.0F / 13};
  const Vec u = Exp(hn::Neg(hn::Abs(x)));
  const Vec z = hn::Div(u, hn::Add(u, Splat(2)));
  return hn::Add(hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kFloats)), x),
                 hn::Mul(z, Polynomial(hn::Mul(z, z), kSeries)));
}

inline void ComputeGates(const RecurrentWeights& weights, const float* gates, float* out) {
  const int num_heads = weights.log_rate.num_cols;
  for (int head = 0; head < num_heads; head += kLanes) {
    const int count = num_heads - head;
    const Vec rate = Exp(LoadUpTo(weights.log_rate.row(0) + head, count));
    const Vec time = Softplus(hn::Add(LoadUpTo(gates + num_heads + head, count),
                                      LoadUpTo(weights.decay_bias.row(0) + head, count)));
    StoreUpTo(Sigmoid(LoadUpTo(gates + head, count)), out + head, count);
    StoreUpTo(Exp(hn::Neg(hn::Mul(rate, time))), out + num_heads + head, count);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
