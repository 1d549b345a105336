// Attention in two passes over the slots, a chunk at a time: scores and their exact maximum, then
// weights and the weighted values. Nothing is rescaled on the way, so no result depends on where
// chunks or segments begin or on which queries share a task.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

static_assert(kBlockSlots % kLanes == 0, "a slot's lane must not depend on the task's first block");

inline constexpr int kMaxTileQueries = 6;
inline constexpr int kMaxTileVectors = HWY_MIN(8, kChunkSlots / kLanes);
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Int8 elements come without their scale. A key's scale is applied to its score, and a value's
// scale to its weight.
template <DType kType>
HWY_INLINE Vec LoadKv(const std::byte* source) {
  if constexpr (kType == DType::kInt8) {
    const auto narrow =
        hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(source));
    return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<FloatTag>(), narrow));
  } else {
    return LoadWidened<kType>(source);
  }
}

// One dimension of consecutive keys, which may span blocks.
template <DType kType, int kNumBlocks>
struct KeyVectors {
  HWY_INLINE Vec Get(int v) const {
    return LoadKv<kType>(blocks[v * kLanes / kBlockSlots] + offset +
                         v * kLanes % kBlockSlots * SizeOf(kType));
  }

  const std::byte* blocks[kNumBlocks];
  int64_t offset;
};

// Consecutive dimensions of one value.
template <DType kType>
struct ValueVectors {
  HWY_INLINE Vec Get(int v) const { return LoadKv<kType>(first + v * kLanes * SizeOf(kType)); }

  const std::byte* first;
};

// One tile of queries in one chunk. While a block is read, the same block of the next chunk,
// blocks[i + kChunkBlocks], is prefetched.
struct ChunkWork {
  const std::byte* const* blocks;
  Range slots;    // within the chunk
  float* scores;  // [query][kChunkSlots]
};

// Scores at least work.slots. `queries` is [head_dim][kRows].
template <DType kType, int kRows>
HWY_NOINLINE void ScoreTile(const ChunkWork& work, const float* queries, int head_dim) {
  constexpr int kVectors = WidestTile(kRows, kMaxTileVectors);
  constexpr int kSlots = kVectors * kLanes;
  constexpr int kNumBlocks = DivideUp(kSlots, kBlockSlots);
  constexpr int kDimBytes = kBlockSlots * SizeOf(kType);
  for (int slot = RoundDown(work.slots.begin, kSlots); slot < work.slots.end; slot += kSlots) {
    KeyVectors<kType, kNumBlocks> keys;
    uintptr_t upcoming[kNumBlocks];
    KVRELAY_UNROLL
    for (int b = 0; b < kNumBlocks; ++b) {
      keys.blocks[b] = work.blocks[slot / kBlockSlots + b] + slot % kBlockSlots * SizeOf(kType);
      upcoming[b] = AddressOf(work.blocks[slot / kBlockSlots + b + kChunkBlocks]);
    }
    keys.offset = 0;

    Tile<kRows, kVectors> tile;
    const float* end = queries + head_dim * kRows;
    for (const float* query = queries; query != end; query += kRows) {
      KVRELAY_UNROLL
      for (int b = 0; b < kNumBlocks; ++b) Prefetch<kDimBytes>(upcoming[b] + keys.offset);
      tile.template Step<1>(query, keys);
      keys.offset += kDimBytes;
    }
    tile.StoreTo(work.scores + slot, kChunkSlots);
  }
}

template <DType kType, int kRows = kMaxTileQueries>
HWY_INLINE void ScoreRows(int num_rows, const ChunkWork& work, const float* queries, int head_dim) {
  if (num_rows == kRows) return ScoreTile<kType, kRows>(work, queries, head_dim);
  if constexpr (kRows > 1) ScoreRows<kType, kRows - 1>(num_rows, work, queries, head_dim);
}

// Adds the weighted values of exactly work.slots, from dimension `dim` on, to `sums`, which is
// [kRows][padded_dim]. Narrower tiles take the dimensions that this width leaves over.
template <DType kType, int kRows, int kVectors = WidestTile(kRows, kMaxTileVectors)>
HWY_NOINLINE void WeighTile(const ChunkWork& work, float* sums, int padded_dim, int dim = 0) {
  constexpr int kTileBytes = kVectors * kLanes * SizeOf(kType);
  const int64_t slot_bytes = padded_dim * SizeOf(kType);
  for (; dim + kVectors * kLanes <= padded_dim; dim += kVectors * kLanes) {
    const int64_t dim_bytes = dim * SizeOf(kType);
    Tile<kRows, kVectors> tile;
    tile.LoadFrom(sums + dim, padded_dim);
    for (unsigned slot = work.slots.begin; slot < work.slots.end;) {
      const unsigned block = slot / kBlockSlots;
      const unsigned end = HWY_MIN(work.slots.end, (block + 1) * kBlockSlots);
      ValueVectors<kType> values = {work.blocks[block] + slot % kBlockSlots * slot_bytes +
                                    dim_bytes};
      // The passes over one block prefetch the next from front to back.
      uintptr_t upcoming = AddressOf(work.blocks[block + kChunkBlocks]) + dim_bytes * kBlockSlots;
      for (const float* weight = work.scores + slot; weight != work.scores + end; ++weight) {
        Prefetch<kTileBytes>(upcoming);
        tile.template Step<kChunkSlots>(weight, values);
        values.first += slot_bytes;
        upcoming += kTileBytes;
      }
      slot = end;
    }
    tile.StoreTo(sums + dim, padded_dim);
  }
  if constexpr (kVectors > 1) {
    if (dim < padded_dim) WeighTile<kType, kRows, kVectors / 2>(work, sums, padded_dim, dim);
  }
}

template <DType kType, int kRows = kMaxTileQueries>
HWY_INLINE void WeighRows(int num_rows, const ChunkWork& work, float* sums, int padded_dim) {
  if (work.slots.empty()) return;
  if (num_rows == kRows) return WeighTile<kType, kRows>(work, sums, padded_dim);
  if constexpr (kRows > 1) WeighRows<kType, kRows - 1>(num_rows, work, sums, padded_dim);
}

// What a task keeps for each query from one segment to the next.
struct QueryState {
  // An implicit constructor would lack the instruction set of the code around it.
  HWY_INLINE QueryState() : maximum(Splat(kMinusInfinity)), total(hn::Zero(kFloats)) {}

  Vec maximum;  // by lane until all scores are known
  Vec total;    // lane i sums the weights of slots i, i + kLanes and so on
};

// One pass over one segment. Queries are counted from the segment's first.
template <DType kType>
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
        scores_(scores) {
    const EvenSplit split = EvenSplit::AtMost(num_queries_, kMaxTileQueries);
    for (; num_tiles_ < split.num_parts(); ++num_tiles_)
      tiles_[num_tiles_] = TileOf(split[num_tiles_]);
  }

  void ScoreKeys() {
    for (int t = 0; t < num_tiles_; ++t) Pack(tiles_[t].queries);
    for (int chunk = 0; chunk < segment_.num_chunks(); ++chunk) {
      PrefetchScales(chunk + 1, task_.head_dim);
      for (int t = 0; t < num_tiles_; ++t) Score(chunk, tiles_[t]);
      for (int q = 0; q < num_queries_; ++q) TrackMaximum(chunk, q);
    }
  }

  void WeighValues() {
    for (int chunk = 0; chunk < segment_.num_chunks(); ++chunk) {
      PrefetchScales(chunk + 1, task_.padded_dim);
      for (int q = 0; q < num_queries_; ++q) Exponentiate(chunk, q);
      for (int t = 0; t < num_tiles_; ++t) Weigh(chunk, tiles_[t]);
    }
  }

 private:
  struct QueryTile {
    Range queries;
    Range seen_by_any;
    Range seen_by_all;  // even if empty, no query's slots begin after it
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

  float* Packed(Range tile) const { return task_.packed_queries + tile.begin * task_.head_dim; }

  void Pack(Range tile) const {
    const float scale = task_.score_scale;
    for (int r = 0; r < tile.size(); ++r) {
      const float* query = queries_[tile.begin + r].values;
      float* packed = Packed(tile) + r;
      for (int d = 0; d < task_.head_dim; ++d) packed[d * tile.size()] = query[d] * scale;
    }
  }

  void Score(int chunk, const QueryTile& tile) const {
    const Range slots = Within(chunk, tile.seen_by_any);
    if (slots.empty()) return;
    ScoreRows<kType>(tile.queries.size(), {Blocks(chunk), slots, Scores(chunk, tile.queries.begin)},
                     Packed(tile.queries), task_.head_dim);
  }

  // Out of line, so that models without a cap pay nothing for it.
  HWY_NOINLINE static void CapScores(float cap, float* scores, Range slots) {
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      Store(SoftCapped(Load(scores + slot), cap), scores + slot);
    }
  }

  // Finishes the scores first, and overwrites those of unseen slots that share a vector with seen
  // ones.
  void TrackMaximum(int chunk, int q) {
    const Range seen = Seen(chunk, q);
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    const int begin = RoundDown(seen.begin, kLanes);
    if constexpr (kType == DType::kInt8) {
      for (int slot = begin; slot < seen.end; slot += kLanes) {
        Store(hn::Mul(Load(scores + slot), Scales(chunk, slot, task_.head_dim)), scores + slot);
      }
    }
    if (HWY_UNLIKELY(task_.score_cap > 0)) CapScores(task_.score_cap, scores, {begin, seen.end});
    if (seen.size() < kChunkSlots) {
      std::fill(scores + begin, scores + seen.begin, kMinusInfinity);
      std::fill(scores + seen.end, scores + RoundUp(seen.end, kLanes), kMinusInfinity);
    }
    Vec maximum = states_[q].maximum;
    for (int slot = begin; slot < seen.end; slot += kLanes) {
      maximum = hn::Max(maximum, Load(scores + slot));
    }
    states_[q].maximum = maximum;
  }

  void Exponentiate(int chunk, int q) {
    const Range seen = Seen(chunk, q);
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    const Vec maximum = states_[q].maximum;
    Vec total = states_[q].total;
    for (int slot = RoundDown(seen.begin, kLanes); slot < seen.end; slot += kLanes) {
      const Vec weight = ExpOfNonPositive(hn::Sub(Load(scores + slot), maximum));
      if constexpr (kType == DType::kInt8) {
        Store(hn::Mul(weight, Scales(chunk, slot, task_.padded_dim)), scores + slot);
      } else {
        Store(weight, scores + slot);
      }
      total = hn::Add(total, weight);
    }
    states_[q].total = total;
  }

  // A weight of zero would not cancel a NaN, so only the slots that all queries of the tile see are
  // weighed together. Each query takes those before and after them alone.
  void Weigh(int chunk, const QueryTile& tile) const {
    const Range any = Within(chunk, tile.seen_by_any);
    const Range all = Within(chunk, tile.seen_by_all);
    for (int q = tile.queries.begin; any.begin < all.begin && q < tile.queries.end; ++q) {
      const Range seen = Seen(chunk, q);
      WeighSlots(chunk, {q, q + 1}, {seen.begin, std::min(seen.end, all.begin)});
    }
    WeighSlots(chunk, tile.queries, all);
    for (int q = tile.queries.begin; all.end < any.end && q < tile.queries.end; ++q) {
      WeighSlots(chunk, {q, q + 1}, {all.end, Seen(chunk, q).end});
    }
  }

  void WeighSlots(int chunk, Range queries, Range slots) const {
    WeighRows<kType>(queries.size(), {Blocks(chunk), slots, Scores(chunk, queries.begin)},
                     task_.sums + (segment_.queries.begin + queries.begin) * task_.padded_dim,
                     task_.padded_dim);
  }

  const AttentionTask& task_;
  const Segment segment_;
  const int num_queries_;
  const Query* const queries_;
  QueryState* const states_;
  const std::byte* const* const blocks_;
  float* const scores_;
  int num_tiles_ = 0;
  QueryTile tiles_[DivideUp(kMaxTaskQueries, kMaxTileQueries)];
};

template <DType kType>
void AttendAs(const AttentionTask& task) {
  const int num_queries = static_cast<int>(task.queries.size());
  QueryState states[kMaxTaskQueries];
  std::fill_n(task.sums, num_queries * task.padded_dim, 0.0F);

  const std::byte* const* blocks = task.blocks;
  for (const bool is_scoring : {true, false}) {
    float* scores = task.scores;
    for (const Segment& segment : task.segments) {
      SegmentPass<kType> pass(task, segment, blocks, scores, states);
      is_scoring ? pass.ScoreKeys() : pass.WeighValues();
      blocks += segment.num_chunks() * kChunkBlocks;
      scores += int64_t{segment.num_chunks()} * segment.queries.size() * kChunkSlots;
    }
    for (int q = 0; is_scoring && q < num_queries; ++q) {
      states[q].maximum = hn::MaxOfLanes(kFloats, states[q].maximum);
    }
  }

  for (int q = 0; q < num_queries; ++q) {
    const Vec total = Splat(SumOf(states[q].total));
    const float* sums = task.sums + q * task.padded_dim;
    for (int d = 0; d < task.head_dim; d += kLanes) {
      StoreUpTo(hn::Div(Load(sums + d), total), task.queries[q].out + d, task.head_dim - d);
    }
  }
}

inline void Attend(const AttentionTask& task) {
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
