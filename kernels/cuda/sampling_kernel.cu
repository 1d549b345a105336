// Samples tokens as HostSampler does, with a block for each request. Nothing is sorted: top-k and
// top-p each come down to the lowest rank that they keep, which is found by bisection.
#include <cfloat>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

// A rank orders tokens by score, and breaks ties in favour of the lower token, so no two are equal.
using Rank = uint64_t;
constexpr Rank kAboveAll = ~Rank{0};

__device__ Rank RankOf(float score, int token) {
  const auto bits = BitCast<uint32_t>(score + 0.0F);  // The sum turns -0 into +0.
  return Rank{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | ~static_cast<uint32_t>(token);
}

__device__ int TokenOf(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// NaN for rank 0, which is below every token's.
__device__ float ScoreOf(Rank rank) {
  const auto bits = static_cast<uint32_t>(rank >> 32);
  return BitCast<float>(bits >> 31 != 0 ? bits ^ 1U << 31 : ~bits);
}

__device__ float Largest(const Eight& eight) {
  float largest = eight.at[0];
  KVRELAY_UNROLL
  for (const float value : eight.at) largest = fmaxf(largest, value);
  return largest;
}

// How a pivot rank divides the tokens.
struct RankSplit {
  double measure;  // The total over the tokens at or above the pivot.
  Rank lowest_above;
  Rank highest_below;
};

// One row of scores. The whole block calls each method, and each thread gets the result.
struct Scores {
  const float* values;
  int size;

  // Calls visit(first_token, scores) for the groups of eight in [begin, end), as thread `thread` of
  // `num_threads`. One block has to read the whole row, so each thread reads several groups ahead.
  template <typename Visit>
  __device__ void ForOwnGroups(int begin, int end, int thread, int num_threads, Visit visit) const {
    constexpr int kAhead = 4;
    const int step = num_threads * kEight;
    int first = begin + thread * kEight;
    if (IsAlignedFor<Eight>(values + first)) {
      for (; first + (kAhead - 1) * step + kEight <= end; first += kAhead * step) {
        Eight groups[kAhead];
        KVRELAY_UNROLL
        for (int i = 0; i < kAhead; ++i) groups[i] = Load<Eight>(values + first + i * step);
        KVRELAY_UNROLL
        for (int i = 0; i < kAhead; ++i) visit(first + i * step, groups[i]);
      }
    }
    for (; first < end; first += step) visit(first, LoadEight(values + first, end - first));
  }

  // Sums term(score, rank) over those. It may leave out tokens below the rank `lowest`.
  template <typename Term>
  __device__ double OwnSum(int begin, int end, int thread, int num_threads, Rank lowest,
                           Term term) const {
    double sum = 0;
    ForOwnGroups(begin, end, thread, num_threads, [&](int first, const Eight& eight) {
      if (Largest(eight) < ScoreOf(lowest)) return;
      sum += Sum(EightOf([&](int i) {
        return first + i < end ? term(eight.at[i], RankOf(eight.at[i], first + i)) : 0.0F;
      }));
    });
    return sum;
  }

  // The best rank, or kAboveAll if a score is not finite.
  __device__ Rank BestIfFinite() const {
    float best = -INFINITY, poison = 0;
    int token = 0;
    ForOwnGroups(0, size, Thread(), kThreads, [&](int first, const Eight& eight) {
      KVRELAY_UNROLL
      for (int i = 0; i < kEight; ++i) {
        poison += eight.at[i] * 0;
        if (eight.at[i] <= best || first + i >= size) continue;
        best = eight.at[i];
        token = first + i;
      }
    });
    return BlockReduce<kWarps>(poison == 0 ? RankOf(best, token) : kAboveAll,
                               [](Rank a, Rank b) { return Max(a, b); });
  }

  // RankSplit::highest_below is exact only if it is at least `lowest`.
  template <typename Measure>
  __device__ RankSplit Count(Rank pivot, Measure measure, Rank lowest = 0) const {
    RankSplit own{0, kAboveAll, 0};
    own.measure = OwnSum(0, size, Thread(), kThreads, lowest, [&](float score, Rank rank) {
      own.lowest_above = rank >= pivot ? Min(own.lowest_above, rank) : own.lowest_above;
      own.highest_below = rank < pivot ? Max(own.highest_below, rank) : own.highest_below;
      return rank >= pivot ? measure(score) : 0.0F;
    });
    return BlockReduce<kWarps>(own, [](const RankSplit& a, const RankSplit& b) {
      return RankSplit{a.measure + b.measure, Min(a.lowest_above, b.lowest_above),
                       Max(a.highest_below, b.highest_below)};
    });
  }

  __device__ Rank BestBelow(Rank limit) const {
    return Count(limit, [](float) { return 0.0F; }).highest_below;
  }

  // The highest rank in [low, best] from which on the measure reaches `wanted`, or else `low`.
  template <typename Measure>
  __device__ Rank Cutoff(Rank low, Rank best, double wanted, Measure measure) const {
    for (Rank high = best; low < high;) {
      const RankSplit split = Count(high - (high - low) / 2, measure, low);
      if (split.measure >= wanted) {
        low = split.lowest_above;
      } else {
        high = Max(low, split.highest_below);
      }
    }
    return low;
  }

  // The token at which the running total of weight(score, rank) passes `fraction` of the whole.
  // Tokens below the rank `lowest` must have no weight.
  // Each warp weighs a segment of the range that holds it, until that is one token.
  template <typename Weight>
  __device__ int Find(double fraction, Rank lowest, Weight weight) const {
    double* const weights = SharedMemory<double>();
    double rest = 0;
    int begin = 0;
    for (int end = size; end - begin > 1;) {
      const int even = static_cast<int>(DivideUp(end - begin, kWarps));
      const int step = even > kEight ? static_cast<int>(RoundUp(even, kEight)) : even;
      const int first = begin + Warp() * step;
      const double own =
          WarpSum(OwnSum(first, Min(end, first + step), Lane(), kWarpSize, lowest, weight));
      if (Lane() == 0) weights[Warp()] = own;
      SyncBlock();
      if (end - begin == size) {
        for (int warp = 0; warp < kWarps; ++warp) rest += weights[warp] * fraction;
      }
      int chosen = -1;
      for (int warp = 0; warp < kWarps; ++warp) {
        if (weights[warp] == 0) continue;
        if (chosen >= 0 && rest < weights[chosen]) break;
        if (chosen >= 0) rest -= weights[chosen];
        chosen = warp;
      }
      SyncBlock();
      begin += chosen * step;
      end = Min(end, begin + step);
    }
    return begin;
  }
};

// The mask's bits for `token` and the rest of its word, from the lowest bit up.
__device__ uint32_t AllowedFrom(const SamplingView& view, const DeviceSampleRequest& request,
                                int token) {
  if (request.first_mask_word < 0) return ~0U;
  return view.masks[request.first_mask_word + token / kMaskWordBits] >> token % kMaskWordBits;
}

// Applies the request's mask and its adjustments.
__device__ Scores Adjust(const SamplingView& view, const DeviceSampleRequest& request,
                         const Scores& logits) {
  float* const scores = view.scores.row(static_cast<int>(blockIdx.x));
  for (int first = Thread() * kEight; first < logits.size; first += kThreads * kEight) {
    const Eight eight = LoadEight(logits.values + first, logits.size - first);
    const uint32_t allowed = AllowedFrom(view, request, first);
    StoreEight(EightOf([&](int i) { return (allowed >> i & 1) != 0 ? eight.at[i] : -INFINITY; }),
               scores + first, logits.size - first);
  }
  SyncBlock();
  for (int i = Thread(); i < request.num_adjustments; i += kThreads) {
    const Adjustment each = view.adjustments[request.first_adjustment + i];
    if ((AllowedFrom(view, request, each.token) & 1) == 0) continue;
    scores[each.token] = each.Apply(logits.values[each.token]);
  }
  SyncBlock();
  return {scores, logits.size};
}

__device__ int Pick(const Scores& scores, Rank best, const DeviceSampleRequest& request) {
  const float best_score = scores.values[TokenOf(best)];
  if (request.first_mask_word >= 0 && best_score == -INFINITY) return -1;
  if (request.given >= 0) return request.given;
  if (request.temperature == 0 || best_score == -INFINITY) return TokenOf(best);
  const auto weight_of = [&](float score) {
    return expf((score - best_score) / request.temperature);
  };
  Rank lowest = 0;
  if (request.top_k > 0)
    lowest = scores.Cutoff(lowest, best, request.top_k, [](float) { return 1.0F; });
  if (request.top_p < 1) {
    lowest = scores.Cutoff(
        lowest, best, scores.Count(lowest, weight_of, lowest).measure * request.top_p, weight_of);
  }
  return scores.Find(request.uniform, lowest, [&](float score, Rank rank) {
    const float weight = weight_of(score);
    return rank >= lowest && weight >= request.min_p ? weight : 0.0F;
  });
}

__device__ void ReportLogprobs(const Scores& logits, Rank best, int sampled, int num_top,
                               DeviceSampleResult& result) {
  const float largest = logits.values[TokenOf(best)];
  const double total = logits.Count(0, [&](float logit) { return expf(logit - largest); }).measure;
  const double log_total = double{largest} + logf(static_cast<float>(total));
  const auto report = [&](int token, TokenLogprob& out) {
    if (Thread() == 0)
      out = {token, fmaxf(static_cast<float>(logits.values[token] - log_total), -FLT_MAX)};
  };
  report(sampled, result.sampled);
  for (int i = 0; i < num_top; ++i) {
    if (i > 0) best = logits.BestBelow(best);
    report(TokenOf(best), result.top[i]);
  }
}

__global__ void __launch_bounds__(kThreads) Sample(SamplingView view) {
  const DeviceSampleRequest request = view.requests[blockIdx.x];
  DeviceSampleResult& result = view.results[blockIdx.x];
  const Scores logits{view.logits.row(request.row), view.logits.num_cols};
  const Rank best = logits.BestIfFinite();
  int token = -1;
  if (best != kAboveAll) {
    const bool adjusts = request.num_adjustments > 0 || request.first_mask_word >= 0;
    const Scores scores = adjusts ? Adjust(view, request, logits) : logits;
    token = Pick(scores, adjusts ? scores.BestBelow(kAboveAll) : best, request);
  }
  if (Thread() == 0) {
    result.sampled.token = token;
    view.tokens[blockIdx.x] = token < 0 ? 0 : token;
  }
  if (token >= 0 && request.num_logprobs >= 0)
    ReportLogprobs(logits, best, token, request.num_logprobs, result);
}

}  // namespace

void LaunchSampling(const SamplingView& view, const Stream& stream) {
  Launch(Sample, {dim3(view.scores.num_rows), kThreads, kWarps * sizeof(RankSplit)}, stream, view);
}

}  // namespace kvrelay::cuda
