// One warp's 16 queries and their online softmax, in the fragments that MultiplyAdd() describes. A
// lane holds parts of two queries, 8 apart, which are called its halves.
#pragma once

#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {

inline constexpr int kWarpQueries = 16;

template <typename T, int kDim>
class OnlineSoftmax {
 public:
  uint32_t queries[kDim / 16][4];
  float sums[kDim / 8][4] = {};

  __device__ OnlineSoftmax(const AttentionView& view, const BlockShare& share)
      : clear_end_(share.end_slot) {
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const TreeMask mask = MaskOf(view, share, half);
      clear_first_ = Max(clear_first_, FirstVisibleSlot(view, mask));
      clear_end_ = Min(clear_end_, mask.num_in_place());
      const Heads query = share.QueryOf(view, QueryToRead(share, half));
      WithElements(query.elements, query.dtype, [&](const auto* values) {
        KVRELAY_UNROLL
        for (int i = 0; i < kDim / 8; ++i) {
          queries[i / 2][i % 2 * 2 + half] = LoadOperand(values + Column() + 8 * i);
        }
      });
    }
  }

  // Turns the scores of the slots from `first` on into weights. Rescale() must follow before the
  // weighted values are added to the sums.
  template <int kFragments>
  __device__ void Weigh(const AttentionView& view, const BlockShare& share, int first,
                        float (&scores)[kFragments][4]) {
    if (view.score_cap > 0) {
      const float cap = view.score_cap / view.score_scale;  // The scores are not yet scaled.
      KVRELAY_UNROLL
      for (int i = 0; i < 4 * kFragments; ++i) {
        scores[i / 4][i % 4] = SoftCapped(scores[i / 4][i % 4], cap);
      }
    }
    if (first < clear_first_ || first + 8 * kFragments > clear_end_) {
      Mask(view, share, first, scores);
    }
    const float scale = ScoreScale(view);
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      float highest = scores[0][2 * half];
      KVRELAY_UNROLL
      for (int i = 1; i < 2 * kFragments; ++i) {
        highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
      }
      const float next = fmaxf(largest_[half], WarpMax(highest, 4) * scale), base = BaseOf(next);
      float total = -0.0F;  // Unlike +0, this changes no sum, so the compiler drops the addition.
      KVRELAY_UNROLL
      for (auto& four : scores) {
        four[2 * half] = Exp2(four[2 * half] * scale - base);
        four[2 * half + 1] = Exp2(four[2 * half + 1] * scale - base);
        total += four[2 * half] + four[2 * half + 1];
      }
      factors_[half] = Exp2(largest_[half] - base);
      largest_[half] = next;
      totals_[half] = totals_[half] * factors_[half] + total;
    }
  }

  __device__ void Rescale() {
    // In a long sequence, most tiles bring no new largest score.
    if (factors_[0] == 1 && factors_[1] == 1) return;
    KVRELAY_UNROLL
    for (int i = 0; i < kDim / 2; ++i) sums[i / 4][i % 4] *= factors_[i % 4 / 2];
  }

  // Two fragments of weights are laid out as one left operand is.
  template <int kFragments>
  __device__ static void Round(const float (&weights)[kFragments][4],
                               uint32_t (&operands)[kFragments / 2][4]) {
    KVRELAY_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i) {
      const float* const pair = &weights[i / 2][i % 2 * 2];
      operands[i / 4][i % 4] = RoundPair<T>(pair[0], pair[1]);
    }
  }

  __device__ void Write(const AttentionView& view, const BlockShare& share) const {
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = WarpSum(totals_[half], 4);
      if (Query(half) >= share.num_queries) continue;
      const BlockShare::Target target =
          share.Finish(view, Query(half), largest_[half], total, /*writes_totals=*/Column() == 0);
      WithElements(target.head.elements, target.head.dtype, [&](auto* values) {
        KVRELAY_UNROLL
        for (int i = 0; i < kDim / 8; ++i) {
          StorePair(sums[i][2 * half] * target.factor, sums[i][2 * half + 1] * target.factor,
                    values + 8 * i + Column());
        }
      });
    }
  }

 private:
  __device__ static int Query(int half) { return Warp() * kWarpQueries + Lane() / 4 + half * 8; }
  __device__ static int Column() { return Lane() % 4 * 2; }

  // Two neighbouring elements of a query, as the tensor cores take them.
  template <typename Given>
  __device__ static uint32_t LoadOperand(const Given* pair) {
    if constexpr (std::is_same_v<Given, T>) {
      return BitCast<uint32_t>(Pack<T, 2>{{pair[0], pair[1]}});
    } else {
      return BitCast<uint32_t>(Pack<T, 2>{
          {Narrow<T>(static_cast<float>(pair[0])), Narrow<T>(static_cast<float>(pair[1]))}});
    }
  }

  // A query that does not exist repeats the last that does.
  __device__ static int QueryToRead(const BlockShare& share, int half) {
    return Min(Query(half), share.num_queries - 1);
  }
  __device__ static TreeMask MaskOf(const AttentionView& view, const BlockShare& share, int half) {
    return view.rows[share.RowOf(view, QueryToRead(share, half))].mask;
  }

  template <int kFragments>
  __device__ static void Mask(const AttentionView& view, const BlockShare& share, int first,
                              float (&scores)[kFragments][4]) {
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const TreeMask mask = MaskOf(view, share, half);
      KVRELAY_UNROLL
      for (int word = 0; word < 8 * kFragments / kMaskSlots; ++word) {
        const uint32_t bits = share.VisibleBits(view, mask, first + word * kMaskSlots) >> Column();
        KVRELAY_UNROLL
        for (int i = 0; i < kMaskSlots / 4; ++i) {
          float& score = scores[word * kMaskSlots / 8 + i / 2][2 * half + i % 2];
          if ((bits >> (i / 2 * 8 + i % 2) & 1) == 0) score = -INFINITY;
        }
      }
    }
  }

  // Both halves see all of the slots [clear_first_, clear_end_), so those need no mask.
  int clear_first_ = 0;
  int clear_end_;
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};   // Of this lane's slots.
  float factors_[2] = {};  // By which the last call of Weigh() has shrunk the earlier weights.
};

}  // namespace kvrelay::cuda
