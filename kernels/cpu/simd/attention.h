// Attention in two passes over the slots, a chunk at a time: scores and their exact maximum, then
// weights and the weighted values. Nothing is rescaled on the way, so no result depends on where
// chunks begin or on which queries share a task.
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

// One dimension of consecutive keys, which may span blocks.
template <DType kType, int kNumBlocks>
struct KeyVectors {
  HWY_INLINE Vec Get(int v) const {
    return LoadWidened<kType>(blocks[v * kLanes / kBlockSlots] + offset +
                              v * kLanes % kBlockSlots * SizeOf(kType));
  }

  const std::byte* blocks[kNumBlocks];
  int64_t offset;
};

// Consecutive dimensions of one value.
template <DType kType>
struct ValueVectors {
  HWY_INLINE Vec Get(int v) const { return LoadWidened<kType>(first + v * kLanes * SizeOf(kType)); }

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

// The state of one AttentionTask.
class TaskRun {
 public:
  explicit TaskRun(const AttentionTask& task)
      : task_(task),
        num_queries_(static_cast<int>(task.queries.size())),
        tiles_(EvenSplit::AtMost(num_queries_, kMaxTileQueries)) {}

  template <DType kType>
  void Run() {
    Begin();
    for (int chunk = 0; chunk < task_.num_chunks; ++chunk) {
      for (int t = 0; t < tiles_.num_parts(); ++t) Score<kType>(chunk, tiles_[t]);
      for (int q = 0; q < num_queries_; ++q) TrackMaximum(chunk, q);
    }
    for (int q = 0; q < num_queries_; ++q) maxima_[q] = hn::MaxOfLanes(kFloats, maxima_[q]);
    for (int chunk = 0; chunk < task_.num_chunks; ++chunk) {
      for (int q = 0; q < num_queries_; ++q) Exponentiate(chunk, q);
      for (int t = 0; t < tiles_.num_parts(); ++t) Weigh<kType>(chunk, tiles_[t]);
    }
    for (int q = 0; q < num_queries_; ++q) Finish(q);
  }

 private:
  // The slots of a chunk that a query sees.
  Range Seen(int chunk, int q) const {
    const Range slots = task_.queries[q].slots;
    return {std::clamp(slots.begin - chunk * kChunkSlots, 0, kChunkSlots),
            std::clamp(slots.end - chunk * kChunkSlots, 0, kChunkSlots)};
  }

  float* Scores(int chunk, int q) const {
    return task_.scores + (int64_t{chunk} * num_queries_ + q) * kChunkSlots;
  }

  float* Sums(int q) const { return task_.sums + q * task_.padded_dim; }

  void Begin() {
    const float scale = task_.score_scale;
    for (int t = 0; t < tiles_.num_parts(); ++t) {
      const Range tile = tiles_[t];
      for (int r = 0; r < tile.size(); ++r) {
        const float* query = task_.queries[tile.begin + r].values;
        float* packed = task_.packed_queries + tile.begin * task_.head_dim + r;
        for (int d = 0; d < task_.head_dim; ++d) packed[d * tile.size()] = query[d] * scale;
      }
    }
    std::fill(Sums(0), Sums(num_queries_), 0.0F);
    for (int q = 0; q < num_queries_; ++q) {
      maxima_[q] = Splat(kMinusInfinity);
      totals_[q] = hn::Zero(kFloats);
    }
  }

  template <DType kType>
  void Score(int chunk, Range tile) {
    const Range slots = {Seen(chunk, tile.begin).begin, Seen(chunk, tile.end - 1).end};
    if (slots.empty()) return;
    ScoreRows<kType>(tile.size(),
                     {task_.blocks + chunk * kChunkBlocks, slots, Scores(chunk, tile.begin)},
                     task_.packed_queries + tile.begin * task_.head_dim, task_.head_dim);
  }

  // Also overwrites the scores of unseen slots that share a vector with seen ones.
  void TrackMaximum(int chunk, int q) {
    const Range seen = Seen(chunk, q);
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    const int begin = RoundDown(seen.begin, kLanes);
    std::fill(scores + begin, scores + seen.begin, kMinusInfinity);
    std::fill(scores + seen.end, scores + RoundUp(seen.end, kLanes), kMinusInfinity);
    Vec maximum = maxima_[q];
    for (int slot = begin; slot < seen.end; slot += kLanes) {
      maximum = hn::Max(maximum, Load(scores + slot));
    }
    maxima_[q] = maximum;
  }

  void Exponentiate(int chunk, int q) {
    const Range seen = Seen(chunk, q);
    if (seen.empty()) return;
    float* scores = Scores(chunk, q);
    const Vec maximum = maxima_[q];
    Vec total = totals_[q];
    for (int slot = RoundDown(seen.begin, kLanes); slot < seen.end; slot += kLanes) {
      const Vec weight = ExpOfNonPositive(hn::Sub(Load(scores + slot), maximum));
      Store(weight, scores + slot);
      total = hn::Add(total, weight);
    }
    totals_[q] = total;
  }

  // A weight of zero would not hide a NaN, so only the slots that all queries of the tile see are
  // weighed together. Each query takes those before and after them alone.
  template <DType kType>
  void Weigh(int chunk, Range tile) {
    const Range first = Seen(chunk, tile.begin);
    const Range last = Seen(chunk, tile.end - 1);
    const Range shared = {last.begin, std::max(last.begin, first.end)};
    for (int q = tile.begin; first.begin < shared.begin && q < tile.end; ++q) {
      const Range seen = Seen(chunk, q);
      WeighSlots<kType>(chunk, {q, q + 1}, {seen.begin, std::min(seen.end, shared.begin)});
    }
    WeighSlots<kType>(chunk, tile, shared);
    for (int q = tile.begin; shared.end < last.end && q < tile.end; ++q) {
      WeighSlots<kType>(chunk, {q, q + 1}, {shared.end, Seen(chunk, q).end});
    }
  }

  template <DType kType>
  void WeighSlots(int chunk, Range queries, Range slots) {
    const std::byte* const* blocks = task_.blocks + (task_.num_chunks + chunk) * kChunkBlocks;
    WeighRows<kType>(queries.size(), {blocks, slots, Scores(chunk, queries.begin)},
                     Sums(queries.begin), task_.padded_dim);
  }

  void Finish(int q) const {
    const Vec total = Splat(SumOf(totals_[q]));
    for (int d = 0; d < task_.head_dim; d += kLanes) {
      StoreUpTo(hn::Div(Load(Sums(q) + d), total), task_.queries[q].out + d, task_.head_dim - d);
    }
  }

  const AttentionTask task_;
  const int num_queries_;
  const EvenSplit tiles_;
  Vec maxima_[kMaxTaskQueries];  // by lane until all scores are known
  Vec totals_[kMaxTaskQueries];  // lane i sums the weights of slots i, i + kLanes and so on
};

inline void Attend(const AttentionTask& task) {
  TaskRun run(task);
  switch (task.dtype) {
    case DType::kF32:
      return run.Run<DType::kF32>();
    case DType::kF16:
      return run.Run<DType::kF16>();
    case DType::kBF16:
      return run.Run<DType::kBF16>();
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
