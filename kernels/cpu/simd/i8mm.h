// The quantised product of many rows with Arm's I8MM. Its instruction multiplies eight inputs of
// two rows by those of two outputs. The sums are exact, so the bits are those of every other
// target.
#pragma once

#include "kernels/cpu/simd/quantized_matmul.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// A method as in block_dots.h. A row without a partner goes through its base class.
template <class Kind>
struct MatrixDot : ByteDot<Kind, true> {
  using Base = ByteDot<Kind, true>;
  using Input = typename Base::Input;
  static constexpr int kOctets = kBlockQuads / 2, kOutputPairs = kBlockOutputs / 2;

  HWY_INLINE explicit MatrixDot(const std::byte* weights) : Base(weights) {
    KVRELAY_UNROLL
    for (int i = 0; i < kOctets * kBlockVectors; ++i) {
      const int octet = i / kBlockVectors, v = i % kBlockVectors;
      const int32x4_t first = Base::Weights(2 * octet, v).raw;
      const int32x4_t second = Base::Weights(2 * octet + 1, v).raw;
      pairs[octet][2 * v] = vzip1q_s32(first, second);
      pairs[octet][2 * v + 1] = vzip2q_s32(first, second);
    }
  }

  template <int kRows>
  requires(kRows % 2 == 0) HWY_INLINE
      void AddRows(const BlockScales<Kind>& scales, const Input* inputs, float* sums) const {
    for (int row = 0; row < kRows; row += 2, inputs += 2, sums += 2 * kBlockOutputs) {
      KVRELAY_UNROLL
      for (int group = 0; group < Kind::kGroups; ++group) AddRowPair(scales, group, inputs, sums);
    }
  }

  HWY_INLINE void AddRowPair(const BlockScales<Kind>& scales, int group, const Input* inputs,
                             float* sums) const {
    constexpr int kGroupOctets = kOctets / Kind::kGroups;
    // Each vector is [row][output], two of each.
    int32x4_t totals[kOutputPairs];
    const int32x4_t start = vcombine_s32(vdup_n_s32(inputs[0].corrections[group]),
                                         vdup_n_s32(inputs[1].corrections[group]));
    KVRELAY_UNROLL
    for (int p = 0; p < kOutputPairs; ++p) totals[p] = start;
    KVRELAY_UNROLL
    for (int i = 0; i < kGroupOctets; ++i) {
      const int octet = group * kGroupOctets + i;
      const int8x16_t x = vcombine_s8(vld1_s8(inputs[0].elements + 8 * octet),
                                      vld1_s8(inputs[1].elements + 8 * octet));
      KVRELAY_UNROLL
      for (int p = 0; p < kOutputPairs; ++p) {
        asm(".arch armv8.2-a+dotprod+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
            : "+w"(totals[p])
            : "w"(x), "w"(pairs[octet][p]));
      }
    }
    KVRELAY_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const int32x4_t left = totals[2 * v], right = totals[2 * v + 1];
      const Ints rows[] = {Ints(vcombine_s32(vget_low_s32(left), vget_low_s32(right))),
                           Ints(vcombine_s32(vget_high_s32(left), vget_high_s32(right)))};
      KVRELAY_UNROLL
      for (int r = 0; r < 2; ++r) {
        AddGroup<Base>(Base::Finish(rows[r], group, inputs[r]), scales, group, v, inputs[r],
                       sums + r * kBlockOutputs + v * kLanes);
      }
    }
  }

  int32x4_t pairs[kOctets][kOutputPairs];  // Each is [output][8 inputs].
};

struct RowPairs {
  template <class Kind, bool kHasDot>
  static void Multiply(const QuantizedTask& task) {
    MultiplyManyRows<MatrixDot<Kind>>(task);
  }
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
