// Attention in one pass over the slots, a chunk at a time: scores, weights, and the weighted
// values. Chunks begin at multiples of kChunkSlots and every query has a softmax of its own, so no
// result depends on where segments begin or on which queries share a task.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/attention_tiles.h"
#include "kernels/cpu/simd/bf16.h"
#include "kernels/cpu/simd/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// The pass over one segment. Queries are counted from the segment's first.
template <DType kType, InputForm kForm>
class SegmentPass {
 public:
  // `chunks` are the segment's own; `softmaxes` are those of the whole task.
  SegmentPass(const AttentionTask& task, const Segment& segment, const ChunkBlocks* chunks,
              OnlineSoftmax* softmaxes)
      : task_(task),
        segment_(segment),
        queries_(&task.queries[segment.queries.begin]),
        softmaxes_(softmaxes + segment.queries.begin),
        seen_by_all_(TileOf({0, segment.queries.size()}).seen_by_all),
        chunk_(chunks) {
    const EvenSplit split = EvenSplit::AtMost(segment.queries.size(), kMaxTileQueries);
    for (; num_tiles_ < split.num_parts(); ++num_tiles_)
      tiles_[num_tiles_] = TileOf(split[num_tiles_]);
  }

  void Run() {
    for (first_slot_ = segment_.slots.begin; first_slot_ < segment_.slots.end;
         first_slot_ += kChunkSlots, ++chunk_) {
      if constexpr (HasScales(kType)) PrefetchScales();
      if constexpr (kIsPaired) PairChunk();
      const bool is_whole = InChunk(seen_by_all_) == kWholeChunk;
      for (int t = 0; t < num_tiles_; ++t) {
        if constexpr (kIsPaired) PrefetchShare(t);
        const QueryTile& tile = tiles_[t];
        if (is_whole || InChunk(tile.seen_by_all) == kWholeChunk) {
          Score(tile.queries, kWholeChunk);
          Exponentiate</*kIsWhole=*/true>(tile.queries);
          WeighTogether(tile.queries, kWholeChunk);
        } else if (const Range slots = InChunk(tile.seen_by_any); !slots.empty()) {
          Score(tile.queries, slots);
          Exponentiate</*kIsWhole=*/false>(tile.queries);
          WeighPart(tile);
        }
      }
    }
  }

 private:
  static constexpr bool kIsPaired = kForm == InputForm::kBf16Pairs;
  static constexpr Range kWholeChunk = {0, kChunkSlots};
  using TileBlocks = std::conditional_t<kIsPaired, PairBlocks, KvBlocks<kType>>;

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

  // The part of `slots` that lies in the present chunk, counted from the chunk's start.
  Range InChunk(Range slots) const {
    const int size = HWY_MIN(kChunkSlots, segment_.slots.end - first_slot_);
    return {std::clamp(slots.begin - first_slot_, 0, size),
            std::clamp(slots.end - first_slot_, 0, size)};
  }

  Range Seen(int q) const { return InChunk(queries_[q].slots); }

  // The scales of a vector of slots, in int8 or fp8 blocks of `dim` dimensions.
  static Vec Scales(const BlockList& blocks, unsigned slot, int dim) {
    const std::byte* scales = blocks[slot / kBlockSlots] + dim * kBlockSlots;
    return Load(reinterpret_cast<const float*>(scales) + slot % kBlockSlots);
  }

  void PrefetchScales() const {
    constexpr int kBytes = kBlockSlots * sizeof(float);
    for (int b = 0; b < kChunkBlocks; ++b) {
      Prefetch<kBytes>(AddressOf(chunk_[1].keys[b] + task_.head_dim * kBlockSlots));
      Prefetch<kBytes>(AddressOf(chunk_[1].values[b] + task_.padded_dim * kBlockSlots));
    }
  }

  // Tiles that read a paired copy prefetch nothing, so each asks for a share of the next chunk
  // here.
  HWY_INLINE void PrefetchShare(int tile) const {
    const int block_bytes = task_.padded_dim * kBlockSlots * SizeOf(kType);
    for (int at = tile * kCacheLineBytes; at < block_bytes; at += num_tiles_ * kCacheLineBytes) {
      KVRELAY_UNROLL
      for (int b = 0; b < kChunkBlocks; ++b) {
        Prefetch<1, CacheLevel::kSecond>(AddressOf(chunk_[1].keys[b]) + at);
        Prefetch<1, CacheLevel::kSecond>(AddressOf(chunk_[1].values[b]) + at);
      }
    }
  }

  // Copies the chunk into pairs. A last slot without a partner is left out of the values.
  void PairChunk() {
    constexpr int kSize = SizeOf(kType);
    const int head_dim = task_.head_dim, padded_dim = task_.padded_dim;
    const int num_slots = InChunk(segment_.slots).end;
    float* pairs = task_.paired_chunk;
    for (int b = 0; b < kChunkBlocks; ++b) {
      paired_.keys[b] = reinterpret_cast<const std::byte*>(pairs);
      const std::byte* keys = chunk_->keys[b];
#pragma GCC unroll 4
      for (int d = 0; d < head_dim; d += 2, keys += 2 * kBlockSlots * kSize, pairs += kBlockSlots) {
        Store(ZipToPairs(keys, keys + kBlockSlots * kSize), pairs);
      }
    }
    for (int slot = 0; slot + 1 < num_slots; slot += 2, pairs += padded_dim) {
      const int block = slot / kBlockSlots, within = slot % kBlockSlots;
      if (within == 0) paired_.values[block] = reinterpret_cast<const std::byte*>(pairs);
      const std::byte* values = chunk_->values[block] + within * padded_dim * kSize;
#pragma GCC unroll 4
      for (int d = 0; d < padded_dim; d += kLanes) {
        Store(ZipToPairs(values + d * kSize, values + (padded_dim + d) * kSize), pairs + d);
      }
    }
  }

  HWY_INLINE void Score(Range queries, Range slots) {
    const int first = segment_.queries.begin + queries.begin;
    ScoreRows<TileBlocks>(
        queries.size(),
        {kIsPaired ? paired_.keys : chunk_->keys, chunk_[1].keys, slots, scores_[0]},
        task_.packed_queries + first * kQueryGroupTerms, task_.head_dim / InputsPerTerm(kForm));
  }

  // Out of line, so that models without a cap pay nothing for it.
  HWY_NOINLINE static void CapScores(float cap, float* scores) {
    for (int slot = 0; slot < kChunkSlots; slot += kLanes) {
      Store(SoftCapped(Load(scores + slot), cap), scores + slot);
    }
  }

  static HWY_INLINE void MaskUnseen(Range seen, float* scores) {
    const Vec begin = Splat(static_cast<float>(seen.begin));
    const Vec end = Splat(static_cast<float>(seen.end));
    Vec slots = hn::Iota(kFloats, 0);
    for (int slot = 0; slot < kChunkSlots; slot += kLanes) {
      const auto is_seen = hn::And(hn::Ge(slots, begin), hn::Lt(slots, end));
      const Vec unseen = Splat(-std::numeric_limits<float>::infinity());
      Store(hn::IfThenElse(is_seen, Load(scores + slot), unseen), scores + slot);
      slots = hn::Add(slots, Splat(kLanes));
    }
  }

  // Replaces a tile's scores with weights. Nearly every chunk is seen whole by all of its queries.
  template <bool kIsWhole>
  HWY_INLINE void Exponentiate(Range queries) {
    for (int q = queries.begin; q < queries.end; ++q) {
      float* const scores = scores_[q - queries.begin];
      if constexpr (HasScales(kType)) {
        for (int slot = 0; slot < kChunkSlots; slot += kLanes) {
          Store(hn::Mul(Load(scores + slot), Scales(chunk_->keys, slot, task_.head_dim)),
                scores + slot);
        }
      }
      if (HWY_UNLIKELY(task_.score_cap > 0)) CapScores(task_.score_cap * kLog2OfE, scores);
      if constexpr (!kIsWhole) MaskUnseen(Seen(q), scores);
      Vec weights[kChunkVectors];
      softmaxes_[q].template Weigh<kForm>(scores, std::span(Sums(q), task_.padded_dim), weights);
      KVRELAY_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        if constexpr (HasScales(kType)) {
          weights[v] = hn::Mul(weights[v], Scales(chunk_->values, v * kLanes, task_.padded_dim));
        }
        if constexpr (!kIsPaired || !kIsWhole) Store(weights[v], scores + v * kLanes);
        if constexpr (kIsPaired) {
          if (v % 2 == 0) continue;
          Store(JoinToPairs(weights[v - 1], weights[v]),
                paired_weights_[q - queries.begin] + v / 2 * kLanes);
        }
      }
    }
  }

  // Weighs slots that all queries of a tile see. With pairs, they begin and end at even slots.
  HWY_INLINE void WeighTogether(Range queries, Range slots) {
    if constexpr (kIsPaired) {
      WeighRows<PairBlocks>(
          queries.size(),
          {paired_.values, chunk_[1].values, {slots.begin / 2, slots.end / 2}, paired_weights_[0]},
          Sums(queries.begin), task_.padded_dim);
    } else {
      WeighSlots(queries, slots, scores_[0]);
    }
  }

  // A weight of zero would not cancel a NaN, so only the slots that all queries of the tile see are
  // weighed together. The heads of each row take those before and after them by themselves.
  void WeighPart(const QueryTile& tile) {
    const Range any = InChunk(tile.seen_by_any);
    Range all = InChunk(tile.seen_by_all);
    if constexpr (kIsPaired) {
      all.begin = RoundUp(all.begin, 2);
      all.end = std::max(all.begin, RoundDown(all.end, 2));
    }
    if (any.begin < all.begin) WeighEdge(tile.queries, {0, all.begin});
    WeighTogether(tile.queries, all);
    if (all.end < any.end) WeighEdge(tile.queries, {all.end, kChunkSlots});
  }

  // Weighs the part of `edge` that each query of a tile sees.
  HWY_NOINLINE void WeighEdge(Range queries, Range edge) {
    for (Range run = {queries.begin, queries.begin + 1}; run.end <= queries.end; ++run.end) {
      if (run.end < queries.end && queries_[run.end].slots == queries_[run.begin].slots) continue;
      const Range seen = Seen(run.begin);
      WeighSlots(run, {std::max(seen.begin, edge.begin), std::min(seen.end, edge.end)},
                 scores_[run.begin - queries.begin]);
      run.begin = run.end;
    }
  }

  void WeighSlots(Range queries, Range slots, float* weights) const {
    WeighRows<KvBlocks<kType>>(queries.size(), {chunk_->values, chunk_[1].values, slots, weights},
                               Sums(queries.begin), task_.padded_dim);
  }

  float* Sums(int q) const { return task_.sums + (segment_.queries.begin + q) * task_.padded_dim; }

  const AttentionTask& task_;
  const Segment segment_;
  const Query* const queries_;
  OnlineSoftmax* const softmaxes_;
  const Range seen_by_all_;
  int num_tiles_ = 0;
  QueryTile tiles_[DivideUp(kMaxTaskQueries, kMaxTileQueries)];

  const ChunkBlocks* chunk_;  // the present chunk
  int first_slot_ = 0;        // of the present chunk
  ChunkBlocks paired_ = {};   // its copy, if terms are pairs
  // The present tile's scores and then its weights, and those weights in pairs.
  HWY_ALIGN float scores_[kMaxTileQueries][kChunkSlots] = {};
  HWY_ALIGN float paired_weights_[kIsPaired ? kMaxTileQueries : 1][kChunkSlots];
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
  const Vec scale = Splat(task.score_scale * kLog2OfE);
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
  OnlineSoftmax softmaxes[kMaxTaskQueries];
  for (int q = 0; q < num_queries; ++q) {
    softmaxes[q].AddSink<kForm>(task.queries[q].sink * kLog2OfE);
  }
  std::fill_n(task.sums, num_queries * task.padded_dim, 0.0F);

  const ChunkBlocks* chunks = task.chunks;
  for (const Segment& segment : task.segments) {
    SegmentPass<kType, kForm>(task, segment, chunks, softmaxes).Run();
    chunks += segment.num_chunks();
  }

  for (int q = 0; q < num_queries; ++q) {
    const Vec total = Splat(softmaxes[q].Total());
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
    case DType::kFp8:
      return AttendAs<DType::kFp8>(task);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
