// Attention in two passes over the slots, a chunk at a time: scores and their exact maximum, then
// weights and the weighted values. Nothing is rescaled on the way, so no result depends on where
// chunks or segments begin or on which queries share a task.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention_tiles.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

static_assert(kBlockSlots % kSumLanes == 0, "a slot's lane must not depend on the first block");

// What a task keeps for each query from one segment to the next.
struct QueryState {
  // An implicit constructor would lack the instruction set of the code around it.
  HWY_INLINE QueryState() : maximum(Splat(kMinusInfinity)) {}

  Vec maximum;  // by lane until all scores are known
  LaneSums total;
};

// One pass over one segment. Queries are counted from the segment's first.
template <DType kType, InputForm kForm>
class SegmentPass {
 public:
  // `blocks` and `scores` are the segment's own; `states` are those of the whole task.
  SegmentPass(const AttentionTask& task, const Segment& segment, const std::byte* const* blocks,
              float* scores, QueryState* states)
      : task_(task),
        segment_(segment),
        num_queries_(segment.queries.size()),
        queries_(&task.queries[segment.queries.begin]),
        states_(states + segment.queries.begin),
        blocks_(blocks),
        scores_(scores),
        seen_by_all_(TileOf({0, num_queries_}).seen_by_all) {
    const EvenSplit split = EvenSplit::AtMost(num_queries_, kMaxTileQueries);
    for (; num_tiles_ < split.num_parts(); ++num_tiles_)
      tiles_[num_tiles_] = TileOf(split[num_tiles_]);
  }

  void ScoreKeys() {
    for (int chunk = 0; chunk < segment_.num_chunks(); ++chunk) {
      PrefetchScales(chunk + 1, task_.head_dim);
      if constexpr (kIsPaired) PairKeys(chunk);
      for (int t = 0; t < num_tiles_; ++t) Score(chunk, tiles_[t]);
      if (IsSeenByAll(chunk)) {
        for (int q = 0; q < num_queries_; ++q) TrackMaximum(chunk, q, kWholeChunk);
      } else {
        for (int q = 0; q < num_queries_; ++q) TrackMaximum(chunk, q, Seen(chunk, q));
      }
    }
  }

  void WeighValues() {
    for (int chunk = 0; chunk < segment_.num_chunks(); ++chunk) {
      PrefetchScales(chunk + 1, task_.padded_dim);
      if constexpr (kIsPaired) PairValues(chunk);
      if (IsSeenByAll(chunk)) {
        for (int q = 0; q < num_queries_; ++q) Exponentiate(chunk, q, kWholeChunk);
      } else {
        for (int q = 0; q < num_queries_; ++q) Exponentiate(chunk, q, Seen(chunk, q));
      }
      for (int t = 0; t < num_tiles_; ++t) Weigh(chunk, tiles_[t]);
    }
  }

 private:
  static constexpr bool kIsPaired = kForm == InputForm::kBf16Pairs;
  // Nearly every chunk is seen whole, and loops over a constant range run faster.
  static constexpr Range kWholeChunk = {0, kChunkSlots};

  struct QueryTile {
    Range queries;
    Range seen_by_any;
    Range seen_by_all;  // If they share no slot, it is empty and lies at the latest first slot.
  };

  QueryTile TileOf(Range queries) const {
    Range any = queries_[queries.begin].slots;
    Range all = any;
    for (int q = queries.begin + 1; q < queries.end; ++q) {
      const Range slots = queries_[q].slots;
      any = {std::min(any.begin, slots.begin), std::max(any.end, slots.end)};
      all = {std::max(all.begin, slots.begin), std::min(all.end, slots.end)};
    }
    return {queries, any, {all.begin, std::max(all.begin, all.end)}};
  }

  // The part of `slots` that lies in a chunk, counted from the chunk's start.
  Range Within(int chunk, Range slots) const {
    const int first = segment_.slots.begin + chunk * kChunkSlots;
    const int size = HWY_MIN(kChunkSlots, segment_.slots.end - first);
    return {std::clamp(slots.begin - first, 0, size), std::clamp(slots.end - first, 0, size)};
  }

  Range Seen(int chunk, int q) const { return Within(chunk, queries_[q].slots); }

  bool IsSeenByAll(int chunk) const { return Within(chunk, seen_by_all_) == kWholeChunk; }

  const std::byte* const* Blocks(int chunk) const { return blocks_ + chunk * kChunkBlocks; }

  float* Scores(int chunk, int q) const {
    return scores_ + (int64_t{chunk} * num_queries_ + q) * kChunkSlots;
  }

  // The scales of a vector of slots, in int8 blocks of `dim` dimensions.
  Vec Scales(int chunk, unsigned slot, int dim) const {
    const std::byte* scales = Blocks(chunk)[slot / kBlockSlots] + dim * kBlockSlots;
    return Load(reinterpret_cast<const float*>(scales) + slot % kBlockSlots);
  }

  void PrefetchScales(int chunk, int dim) const {
    if constexpr (kType != DType::kInt8) return;
    for (int b = 0; b < kChunkBlocks; ++b) {
      Prefetch<kBlockSlots * sizeof(float)>(AddressOf(Blocks(chunk)[b] + dim * kBlockSlots));
    }
  }

  // Lists the blocks of a chunk's paired copy, and after them those to prefetch. Returns where the
  // copy goes.
  float* ListPairedBlocks(int chunk, int dim) {
    for (int b = 0; b < kChunkBlocks; ++b) {
      const float* block = task_.paired_chunk + b * dim * kBlockSlots / 2;
      paired_blocks_[b] = reinterpret_cast<const std::byte*>(block);
      paired_blocks_[b + kChunkBlocks] = Blocks(chunk + 1)[b];
    }
    return task_.paired_chunk;
  }

  void PairKeys(int chunk) {
    constexpr int kDimBytes = kBlockSlots * SizeOf(DType::kBF16);
    const int dim = task_.head_dim;
    float* pairs = ListPairedBlocks(chunk, dim);
    for (int b = 0; b < kChunkBlocks; ++b) {
      const std::byte* keys = Blocks(chunk)[b];
#pragma GCC unroll 4
      for (int d = 0; d < dim; d += 2, keys += 2 * kDimBytes, pairs += kBlockSlots) {
        Store(ZipToPairs(keys, keys + kDimBytes), pairs);
      }
    }
  }

  // A last slot without a partner is left out.
  void PairValues(int chunk) {
    constexpr int kSize = SizeOf(DType::kBF16);
    const int dim = task_.padded_dim, num_slots = Within(chunk, segment_.slots).end;
    float* pairs = ListPairedBlocks(chunk, dim);
    for (int slot = 0; slot + 1 < num_slots; slot += 2, pairs += dim) {
      const std::byte* values =
          Blocks(chunk)[slot / kBlockSlots] + slot % kBlockSlots * dim * kSize;
#pragma GCC unroll 4
      for (int d = 0; d < dim; d += kLanes) {
        Store(ZipToPairs(values + d * kSize, values + (dim + d) * kSize), pairs + d);
      }
    }
  }

  void Score(int chunk, const QueryTile& tile) const {
    const Range slots = Within(chunk, tile.seen_by_any);
    if (slots.empty()) return;
    const int first = tile.queries.begin;
    ScoreRows<std::conditional_t<kIsPaired, PairBlocks, KvBlocks<kType>>>(
        tile.queries.size(),
        {kIsPaired ? paired_blocks_ : Blocks(chunk), slots, Scores(chunk, first)},
        task_.packed_queries + (segment_.queries.begin + first) * kQueryGroupTerms,
        task_.head_dim / InputsPerTerm(kForm));
  }

  // Out of line, so that models without a cap pay nothing for it.
  HWY_NOINLINE static void CapScores(float cap, float* scores, Range slots) {
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      Store(SoftCapped(Load(scores + slot), cap), scores + slot);
    }
  }

  // Applies int8's scales and the soft cap, masks the unseen slots of blocks that are partly seen,
  // and updates the query's maximum.
  HWY_INLINE void TrackMaximum(int chunk, int q, Range seen) {
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    const int begin = RoundDown(seen.begin, kSumLanes), end = RoundUp(seen.end, kSumLanes);
    if constexpr (kType == DType::kInt8) {
      for (int slot = begin; slot < seen.end; slot += kLanes) {
        Store(hn::Mul(Load(scores + slot), Scales(chunk, slot, task_.head_dim)), scores + slot);
      }
    }
    if (HWY_UNLIKELY(task_.score_cap > 0)) CapScores(task_.score_cap, scores, {begin, seen.end});
    if (seen.size() < kChunkSlots) {
      std::fill(scores + begin, scores + seen.begin, kMinusInfinity);
      std::fill(scores + seen.end, scores + end, kMinusInfinity);
    }
    Vec maximum = states_[q].maximum;
#pragma GCC unroll 4
    for (int slot = begin; slot < seen.end; slot += kLanes) {
      maximum = hn::Max(maximum, Load(scores + slot));
    }
    states_[q].maximum = maximum;
  }

  // A bf16 weight is rounded to nearest with ties away from zero, and counts in the total as that.
  static HWY_INLINE Vec WeightOf(Vec score) {
    if constexpr (kForm == InputForm::kF32) return ExpOfNonPositive(score, kFineExp2);
    return UpperHalves(ExpOfNonPositive(score, kCoarseExp2), hn::Set(kWords, 0x8000));
  }

  HWY_INLINE void Exponentiate(int chunk, int q, Range seen) {
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    Prefetch<kChunkSlots * sizeof(float)>(AddressOf(Scores(chunk + 1, q)));
    const Vec maximum = states_[q].maximum;
    LaneSums total = states_[q].total;
#pragma GCC unroll 4
    for (int first = RoundDown(seen.begin, kSumLanes); first < seen.end; first += kSumLanes) {
      KVRELAY_UNROLL
      for (int lane = 0; lane < kSumLanes; lane += kLanes) {
        const int slot = first + lane;
        const Vec weight = WeightOf(hn::Sub(Load(scores + slot), maximum));
        if constexpr (kType == DType::kInt8) {
          Store(hn::Mul(weight, Scales(chunk, slot, task_.padded_dim)), scores + slot);
        } else {
          Store(weight, scores + slot);
        }
        total.Add(lane, weight);
      }
    }
    states_[q].total = total;
    if constexpr (kIsPaired) {
      KVRELAY_UNROLL
      for (int slot = 0; slot < kChunkSlots; slot += 2 * kLanes) {
        Store(JoinToPairs(Load(scores + slot), Load(scores + slot + kLanes)),
              paired_weights_[q] + slot / 2);
      }
    }
  }

  // A weight of zero would not cancel a NaN, so only the slots that all queries of the tile see are
  // weighed together. The heads of each row take those before and after them by themselves.
  void Weigh(int chunk, const QueryTile& tile) {
    const Range any = Within(chunk, tile.seen_by_any);
    Range all = Within(chunk, tile.seen_by_all);
    if constexpr (kIsPaired) {
      all.begin = RoundUp(all.begin, 2);
      all.end = std::max(all.begin, RoundDown(all.end, 2));
    }
    if (any.begin < all.begin) WeighEdge(chunk, tile.queries, {0, all.begin});
    if constexpr (kIsPaired) {
      WeighRows<PairBlocks>(
          tile.queries.size(),
          {paired_blocks_, {all.begin / 2, all.end / 2}, paired_weights_[tile.queries.begin]},
          Sums(tile.queries.begin), task_.padded_dim);
    } else {
      WeighSlots(chunk, tile.queries, all);
    }
    if (all.end < any.end) WeighEdge(chunk, tile.queries, {all.end, kChunkSlots});
  }

  // Weighs the part of `edge` that each query sees.
  void WeighEdge(int chunk, Range queries, Range edge) const {
    for (Range run = {queries.begin, queries.begin + 1}; run.end <= queries.end; ++run.end) {
      if (run.end < queries.end && queries_[run.end].slots == queries_[run.begin].slots) continue;
      const Range seen = Seen(chunk, run.begin);
      WeighSlots(chunk, run, {std::max(seen.begin, edge.begin), std::min(seen.end, edge.end)});
      run.begin = run.end;
    }
  }

  void WeighSlots(int chunk, Range queries, Range slots) const {
    WeighRows<KvBlocks<kType>>(queries.size(), {Blocks(chunk), slots, Scores(chunk, queries.begin)},
                               Sums(queries.begin), task_.padded_dim);
  }

  float* Sums(int q) const { return task_.sums + (segment_.queries.begin + q) * task_.padded_dim; }

  const AttentionTask& task_;
  const Segment segment_;
  const int num_queries_;
  const Query* const queries_;
  QueryState* const states_;
  const std::byte* const* const blocks_;
  float* const scores_;
  const Range seen_by_all_;
  int num_tiles_ = 0;
  QueryTile tiles_[DivideUp(kMaxTaskQueries, kMaxTileQueries)];
  // The present chunk's blocks and weights, if terms are pairs.
  const std::byte* paired_blocks_[2 * kChunkBlocks];
  HWY_ALIGN float paired_weights_[kIsPaired ? kMaxTaskQueries : 1][kChunkSlots];
};

inline void PrefetchRows(const AttentionTask& task) {
  for (const Query& query : task.queries) {
    for (int d = 0; d < task.head_dim; d += kCacheLineBytes / sizeof(float)) {
      Prefetch<1>(AddressOf(query.values + d));
      Prefetch<1, CacheLevel::kSecond>(AddressOf(query.out + d));
    }
  }
}

template <InputForm kForm>
void PackQueries(const AttentionTask& task) {
  const Vec scale = Splat(task.score_scale);
  for (int q = 0; q < std::ssize(task.queries); ++q) {
    for (int term = 0, d = 0; d < task.head_dim;
         term += kLanes, d += kLanes * InputsPerTerm(kForm)) {
      float* group = task.packed_queries + RoundDown(term, kQueryGroupTerms) * kMaxTaskQueries;
      Store(LoadTerms<kForm>(task.queries[q].values + d, task.head_dim - d, scale),
            group + q * kQueryGroupTerms + term % kQueryGroupTerms);
    }
  }
}

template <DType kType, InputForm kForm = InputForm::kF32>
void AttendAs(const AttentionTask& task) {
  const int num_queries = static_cast<int>(task.queries.size());
  PrefetchRows(task);
  PackQueries<kForm>(task);
  QueryState states[kMaxTaskQueries];
  std::fill_n(task.sums, num_queries * task.padded_dim, 0.0F);

  const std::byte* const* blocks = task.blocks;
  for (const bool is_scoring : {true, false}) {
    float* scores = task.scores;
    for (const Segment& segment : task.segments) {
      SegmentPass<kType, kForm> pass(task, segment, blocks, scores, states);
      is_scoring ? pass.ScoreKeys() : pass.WeighValues();
      blocks += segment.num_chunks() * kChunkBlocks;
      scores += int64_t{segment.num_chunks()} * segment.queries.size() * kChunkSlots;
    }
    for (int q = 0; is_scoring && q < num_queries; ++q) {
      states[q].maximum = hn::MaxOfLanes(kFloats, states[q].maximum);
    }
  }

  for (int q = 0; q < num_queries; ++q) {
    const Vec total = Splat(states[q].total.Total());
    const float* sums = task.sums + q * task.padded_dim;
    for (int d = 0; d < task.head_dim; d += kLanes) {
      StoreUpTo(hn::Div(Load(sums + d), total), task.queries[q].out + d, task.head_dim - d);
    }
  }
}

// Every table takes kBf16, and some take kBf16Pairs too.
template <InputForm kAttentionForm>
void Attend(const AttentionTask& task) {
  // Pairing a chunk pays only if several tiles of queries read it.
  if (task.form == kAttentionForm && task.queries.size() > kMaxTileQueries) {
    return AttendAs<DType::kBF16, kAttentionForm>(task);
  }
  if (task.form != InputForm::kF32) return AttendAs<DType::kBF16, InputForm::kBf16>(task);
  switch (task.dtype) {
    case DType::kF32:
      return AttendAs<DType::kF32>(task);
    case DType::kF16:
      return AttendAs<DType::kF16>(task);
    case DType::kBF16:
      return AttendAs<DType::kBF16>(task);
    case DType::kInt8:
      return AttendAs<DType::kInt8>(task);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
