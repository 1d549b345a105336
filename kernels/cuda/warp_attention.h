// Attention on the tensor cores, with an online softmax: 16 queries in one warp, over tiles of
// slots that its block fetches. MultiplyAdd() says which elements a lane holds.
#pragma once

#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {

inline constexpr int kWarpQueries = 16;

// A head in shared memory. The padding keeps eight neighbouring ones in different banks.
template <typename T, int kDim>
using SharedHead = T[kDim + 8];

template <typename T, int kDim, int kQueries, int kSlots>
struct SharedTiles {
  SharedHead<T, kDim> queries[kQueries];
  SharedHead<T, kDim> keys[kSlots];
  SharedHead<T, kDim> values[kSlots];

  // `query(i)` returns the address of query i. The queries from `count` on are set to zero.
  template <typename Query>
  __device__ void FetchQueries(int count, Query query) {
    for (int i = Thread() * kEight; i < kQueries * kDim; i += kAttentionThreads * kEight) {
      StoreEight(i / kDim < count ? LoadEight(query(i / kDim) + i % kDim) : Eight{},
                 &queries[i / kDim][i % kDim]);
    }
  }

  // Starts to copy the first slots of `segment`, with eight threads to a slot.
  __device__ void Fetch(const AttentionView& view, const Segment& segment, bool is_value) {
    const KvLayer& kv = view.kv;
    constexpr int kTeam = 8;
    for (int slot = Thread() / kTeam; slot < kSlots; slot += kAttentionThreads / kTeam) {
      T* const to = is_value ? values[slot] : keys[slot];
      const int own = Thread() % kTeam * kEight;
      if (segment.first + slot >= segment.end) {
        for (int d = own; d < kDim; d += kTeam * kEight) Store(uint4{}, to + d);
        continue;
      }
      const int64_t head = segment.HeadIndex(view, slot, is_value);
      if (kv.heads.dtype != DType::kInt8) {
        const T* const from = reinterpret_cast<const T*>(kv.heads.elements) + head * kDim;
        for (int d = own; d < kDim; d += kTeam * kEight) CopyAsync(to + d, from + d);
        continue;
      }
      const float scale = kv.heads.scales[head];
      for (int d = 2 * own; d < kDim; d += 2 * kTeam * kEight) {
        const auto integers = Load<Pack<int8_t, 2 * kEight>>(kv.heads.elements + head * kDim + d);
        StoreEight(EightOf([&](int i) { return integers.at[i] * scale; }), to + d);
        StoreEight(EightOf([&](int i) { return integers.at[kEight + i] * scale; }),
                   to + d + kEight);
      }
    }
  }
};

// A lane holds parts of two of the warp's queries, 8 apart. The warp sees kSlots of each tile.
template <typename T, int kDim, int kSlots>
struct WarpAttention {
  int own_slots[2];  // of the queries' tokens; -1 if there is no such query
  float largest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // of this lane's slots
  float sums[kDim / 8][4] = {};

  __device__ static int Query(int half) { return Lane() / 4 + half * 8; }
  __device__ static int Column() { return Lane() % 4 * 2; }

  // The whole block goes through `segment`. Values arrive while the keys are scored, and the next
  // keys while the values are summed.
  template <int kQueries, int kTileSlots>
  __device__ void Sweep(const AttentionView& view, Segment segment,
                        SharedTiles<T, kDim, kQueries, kTileSlots>& shared) {
    const int first_query = Warp() * kWarpQueries % kQueries, offset = Warp() * kSlots % kTileSlots;
    shared.Fetch(view, segment, /*is_value=*/false);
    while (segment.first < segment.end) {
      AwaitCopies();
      SyncBlock();
      shared.Fetch(view, segment, /*is_value=*/true);
      float scores[kSlots / 8][4] = {};
      Score(shared.queries + first_query, shared.keys + offset, scores);
      if (view.score_cap > 0) Cap(view.score_cap / view.score_scale, scores);
      uint32_t weights[kSlots / 16][4];
      Weigh<0>(view, segment.first + offset, scores, weights);
      Weigh<1>(view, segment.first + offset, scores, weights);

      AwaitCopies();
      SyncBlock();
      segment.first += kTileSlots;
      if (segment.first < segment.end) shared.Fetch(view, segment, /*is_value=*/false);
      AddValues(shared.values + offset, weights);
    }
    KVRELAY_UNROLL
    for (float& total : totals) total = WarpSum(total, 4);
  }

  // Writes this lane's part of one query's sums, times `factor`.
  __device__ void Write(int half, float factor, float* head) const {
    KVRELAY_UNROLL
    for (int i = 0; i < kDim / 4; ++i)
      head[i / 2 * 8 + Column() + i % 2] = sums[i / 2][2 * half + i % 2] * factor;
  }

 private:
  __device__ static void Score(const SharedHead<T, kDim>* queries, const SharedHead<T, kDim>* keys,
                               float (&scores)[kSlots / 8][4]) {
    KVRELAY_UNROLL
    for (int d = 0; d < kDim; d += 16) {
      uint32_t left[4], right[4];
      LoadMatrices<false>(&queries[Lane() % 16][d + Lane() / 16 * 8], left);
      KVRELAY_UNROLL
      for (int slot = 0; slot < kSlots; slot += 16) {
        LoadMatrices<false>(&keys[slot + Lane() / 16 * 8 + Lane() % 8][d + Lane() / 8 % 2 * 8],
                            right);
        MultiplyAdd<T>(left, {right[0], right[1]}, scores[slot / 8]);
        MultiplyAdd<T>(left, {right[2], right[3]}, scores[slot / 8 + 1]);
      }
    }
  }

  // The scores are not yet scaled, and neither is `cap`.
  __device__ static void Cap(float cap, float (&scores)[kSlots / 8][4]) {
    KVRELAY_UNROLL
    for (int i = 0; i < kSlots / 2; ++i)
      scores[i / 4][i % 4] = SoftCapped(scores[i / 4][i % 4], cap);
  }

  // Turns one query's scores of the slots from `first` on into weights. Two fragments of those are
  // laid out as one left operand is.
  template <int kHalf>
  __device__ void Weigh(const AttentionView& view, int first, float (&scores)[kSlots / 8][4],
                        uint32_t (&weights)[kSlots / 16][4]) {
    const int last_seen = own_slots[kHalf], first_seen = view.FirstSeenBy(last_seen);
    float next = largest[kHalf];
    KVRELAY_UNROLL
    for (int i = 0; i < kSlots / 4; ++i) {
      const int slot = first + i / 2 * 8 + Column() + i % 2;
      float& score = scores[i / 2][2 * kHalf + i % 2];
      score = slot >= first_seen && slot <= last_seen ? score * ScoreScale(view) : -INFINITY;
      next = fmaxf(next, score);
    }
    next = WarpMax(next, 4);
    const float base = BaseOf(next), rescale = exp2f(largest[kHalf] - base);
    largest[kHalf] = next;
    totals[kHalf] *= rescale;
    KVRELAY_UNROLL
    for (int i = 0; i < kDim / 4; ++i) sums[i / 2][2 * kHalf + i % 2] *= rescale;
    KVRELAY_UNROLL
    for (int f = 0; f < kSlots / 8; ++f) {
      const Pack<T, 2> pair = {
          {T(exp2f(scores[f][2 * kHalf] - base)), T(exp2f(scores[f][2 * kHalf + 1] - base))}};
      // The total is of the rounded weights, so that those really used add up to one.
      totals[kHalf] += static_cast<float>(pair.at[0]) + static_cast<float>(pair.at[1]);
      weights[f / 2][f % 2 * 2 + kHalf] = BitCast<uint32_t>(pair);
    }
  }

  __device__ void AddValues(const SharedHead<T, kDim>* values,
                            const uint32_t (&weights)[kSlots / 16][4]) {
    KVRELAY_UNROLL
    for (int slot = 0; slot < kSlots; slot += 16) {
      KVRELAY_UNROLL
      for (int d = 0; d < kDim; d += 16) {
        uint32_t right[4];
        LoadMatrices<true>(&values[slot + Lane() % 16][d + Lane() / 16 * 8], right);
        MultiplyAdd<T>(weights[slot / 16], {right[0], right[1]}, sums[d / 8]);
        MultiplyAdd<T>(weights[slot / 16], {right[2], right[3]}, sums[d / 8 + 1]);
      }
    }
  }
};

template <typename T, int kDim>
struct TensorShape {};

// Calls `launch` with the TensorShape of a cache that the tensor cores serve, and otherwise returns
// false. Int8 is widened to f16. An f32 cache is not served, because the tensor cores would round
// it.
template <typename Launcher>
bool WithTensorShape(int head_dim, DType dtype, Launcher launch) {
  const auto among = [&]<typename T, int... kDims>(T, std::integer_sequence<int, kDims...>) {
    return ((head_dim == kDims && (launch(TensorShape<T, kDims>()), true)) || ...);
  };
  constexpr std::integer_sequence<int, 64, 80, 96, 128, 256> kHeadDims;
  if (dtype == DType::kBF16) return among(__nv_bfloat16(), kHeadDims);
  return dtype != DType::kF32 && among(__half(), kHeadDims);
}

}  // namespace kvrelay::cuda
