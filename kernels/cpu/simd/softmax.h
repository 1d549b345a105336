// The online softmax: scores become weights a chunk at a time, before the later ones are known.
#pragma once

#include <limits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline constexpr int kChunkVectors = kChunkSlots / kLanes;
static_assert(kChunkSlots % kSumLanes == 0);

// The softmax of one query, in base 2. A weight is 2^(score - reference). The reference is the
// largest score of some chunk so far. Raising it means rescaling all earlier sums, so it is raised
// only when a score passes it by more than kHeadroom.
class OnlineSoftmax {
 public:
  // An implicit constructor would lack the instruction set of the code around it.
  HWY_INLINE OnlineSoftmax() : reference_(std::numeric_limits<float>::lowest()) {}

  // Counts a score that has no value. It must be the first.
  template <InputForm kForm>
  HWY_INLINE void AddSink(float score) {
    if (score < reference_) return;
    reference_ = score;
    total_.Add(0, hn::IfThenElseZero(hn::FirstN(kFloats, 1), WeightOf<kForm>(hn::Zero(kFloats))));
  }

  // Turns a chunk's scores into `weights`. `sums` holds the query's weighted values so far.
  template <InputForm kForm>
  HWY_INLINE void Weigh(const float* scores, std::span<float> sums, Vec (&weights)[kChunkVectors]) {
    Vec maximum = Load(scores);
    KVRELAY_UNROLL
    for (int v = 1; v < kChunkVectors; ++v) maximum = hn::Max(maximum, Load(scores + v * kLanes));
    if (HWY_UNLIKELY(!hn::AllFalse(kFloats, hn::Gt(maximum, Splat(reference_ + kHeadroom))))) {
      RaiseTo(hn::GetLane(hn::MaxOfLanes(kFloats, maximum)), sums);
    }
    const Vec reference = Splat(reference_);
    LaneSums total = total_;
    KVRELAY_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) {
      weights[v] = WeightOf<kForm>(hn::Sub(Load(scores + v * kLanes), reference));
      total.Add(v * kLanes, weights[v]);
    }
    total_ = total;
  }

  // The sum of all weights so far.
  HWY_INLINE float Total() const { return total_.Total(); }

 private:
  static constexpr float kHeadroom = 8;

  // A factor that all weights share cancels in the softmax. So for bf16 weights a parabola that
  // fits about 4.19 * 2^r within 0.2% is enough, and they are cut off rather than rounded.
  template <InputForm kForm>
  static HWY_INLINE Vec WeightOf(Vec exponent) {
    if constexpr (kForm == InputForm::kF32) return Exp2(exponent);
    constexpr float kParabola[] = {4.19598F, 2.95034F, 1};
    return UpperHalves(Exp2(exponent, kParabola), hn::Zero(kWords));
  }

  HWY_INLINE void RaiseTo(float reference, std::span<float> sums) {
    const Vec factor = Exp2(Splat(reference_ - reference));
    reference_ = reference;
    total_.Scale(factor);
    for (size_t d = 0; d < sums.size(); d += kLanes) {
      // Whatever is added to a sum of at least 2^-90 cannot leave a denormal.
      const Vec sum = hn::Mul(Load(&sums[d]), factor);
      Store(hn::IfThenZeroElse(hn::Lt(hn::Abs(sum), Splat(0x1p-90F)), sum), &sums[d]);
    }
  }

  LaneSums total_;
  float reference_;
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
