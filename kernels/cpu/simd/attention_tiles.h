// The two products of attention, for a few queries and one chunk of slots: queries by keys, and
// softmax weights by values.
#pragma once

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

inline constexpr int kMaxTileQueries = 6;
inline constexpr int kMaxTileVectors = HWY_MIN(8, kChunkSlots / kLanes);

// The values of a vector of E4M3 codes. Below its sign, a code's bits are those of an f16 that is
// 256 times as small, without the highest bit of the exponent.
HWY_INLINE Vec LoadE4m3(const std::byte* source) {
  const hn::Rebind<int16_t, FloatTag> halves;
  const auto codes = hn::PromoteTo(
      halves, hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(source)));
  const auto top_of_exponent = hn::Set(halves, 0x4000);
  const auto bits = hn::AndNot(top_of_exponent, hn::ShiftLeft<7>(codes));
  // Only E4M3's NaN carries into that highest bit, and so becomes a NaN of f16.
  const auto carry = hn::And(hn::Add(bits, hn::Set(halves, 0x80)), top_of_exponent);
  return hn::Mul(WidenF16(hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), hn::Or(bits, carry))),
                 Splat(256));
}

// How a tile reads blocks of this type. Int8 and fp8 come without their scale: a key's scale is
// applied to its score, and a value's scale to its weight.
template <DType kType, Term kTermOfBlocks = Term::kFloat>
struct KvBlocks {
  static constexpr Term kTerm = kTermOfBlocks;
  static constexpr int kTermBytes = SizeOf(kType);
  // The terms that a block of values has for each dimension.
  static constexpr int kValueTerms = kTerm == Term::kPair ? kBlockSlots / 2 : kBlockSlots;

  static HWY_INLINE Vec Load(const std::byte* source) {
    if constexpr (kType == DType::kInt8) {
      const auto narrow =
          hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(source));
      return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<FloatTag>(), narrow));
    } else if constexpr (kType == DType::kFp8) {
      return LoadE4m3(source);
    } else {
      return LoadWidened<kType>(source);
    }
  }
};

// Copies of bf16 blocks in which a term is two dimensions of a key, or one dimension of two values.
// A pair is loaded like one float.
using PairBlocks = KvBlocks<DType::kF32, Term::kPair>;

// One term of consecutive keys, which may span blocks.
template <class Blocks, int kNumBlocks>
struct KeyVectors {
  HWY_INLINE Vec Get(int v) const {
    return Blocks::Load(blocks[v * kLanes / kBlockSlots] + offset +
                        v * kLanes % kBlockSlots * Blocks::kTermBytes);
  }

  const std::byte* blocks[kNumBlocks];
  int64_t offset;
};

// One term of consecutive dimensions of the values.
template <class Blocks>
struct ValueVectors {
  HWY_INLINE Vec Get(int v) const { return Blocks::Load(first + v * kLanes * Blocks::kTermBytes); }

  const std::byte* first;
};

// One tile of queries in the keys or the values of one chunk.
struct ChunkWork {
  const BlockList& blocks;
  const BlockList& upcoming;  // Each is prefetched while its counterpart is read, except in pairs.
  Range slots;                // within the chunk; for values, counted in terms
  float* scores;              // [query][kChunkSlots], or the weights in their place
};

// Scores at least work.slots. `queries` is the tile's first in AttentionTask::packed_queries.
template <class Blocks, int kRows>
HWY_NOINLINE void ScoreTile(const ChunkWork& work, const float* queries, int depth) {
  constexpr int kVectors = WidestTile(kRows, kMaxTileVectors);
  constexpr int kSlots = kVectors * kLanes;
  constexpr int kNumBlocks = DivideUp(kSlots, kBlockSlots);
  constexpr int kStepBytes = kBlockSlots * Blocks::kTermBytes;
  for (int slot = RoundDown(work.slots.begin, kSlots); slot < work.slots.end; slot += kSlots) {
    KeyVectors<Blocks, kNumBlocks> keys;
    uintptr_t upcoming[kNumBlocks];
    KVRELAY_UNROLL
    for (int b = 0; b < kNumBlocks; ++b) {
      keys.blocks[b] =
          work.blocks[slot / kBlockSlots + b] + slot % kBlockSlots * Blocks::kTermBytes;
      upcoming[b] = AddressOf(work.upcoming[slot / kBlockSlots + b]);
    }
    keys.offset = 0;

    Tile<kRows, kVectors, Blocks::kTerm> tile;
    for (int first = 0; first < depth; first += kQueryGroupTerms) {
      const float* query = queries + first * kMaxTaskQueries;
      const float* const end = query + HWY_MIN(kQueryGroupTerms, depth - first);
      for (; query != end; ++query, keys.offset += kStepBytes) {
        if constexpr (Blocks::kTerm == Term::kFloat) {
          KVRELAY_UNROLL
          for (int b = 0; b < kNumBlocks; ++b) Prefetch<kStepBytes>(upcoming[b] + keys.offset);
        }
        tile.template Step<kQueryGroupTerms>(query, keys);
      }
    }
    tile.StoreTo(work.scores + slot, kChunkSlots);
  }
}

template <class Blocks, int kRows = kMaxTileQueries>
HWY_INLINE void ScoreRows(int num_rows, const ChunkWork& work, const float* queries, int depth) {
  if (num_rows == kRows) return ScoreTile<Blocks, kRows>(work, queries, depth);
  if constexpr (kRows > 1) ScoreRows<Blocks, kRows - 1>(num_rows, work, queries, depth);
}

// Adds the weighted values of exactly work.slots, from dimension `dim` on, to `sums`, which is
// [kRows][padded_dim]. Narrower tiles take the dimensions that this width leaves over.
template <class Blocks, int kRows, int kVectors = WidestTile(kRows, kMaxTileVectors)>
HWY_NOINLINE void WeighTile(const ChunkWork& work, float* sums, int padded_dim, int dim = 0) {
  constexpr int kTileBytes = kVectors * kLanes * Blocks::kTermBytes;
  const int64_t slot_bytes = padded_dim * Blocks::kTermBytes;
  for (; dim + kVectors * kLanes <= padded_dim; dim += kVectors * kLanes) {
    const int64_t dim_bytes = dim * Blocks::kTermBytes;
    Tile<kRows, kVectors, Blocks::kTerm> tile;
    tile.LoadFrom(sums + dim, padded_dim);
    for (unsigned slot = work.slots.begin; slot < work.slots.end;) {
      const unsigned block = slot / Blocks::kValueTerms;
      const unsigned end = HWY_MIN(work.slots.end, (block + 1) * Blocks::kValueTerms);
      ValueVectors<Blocks> values = {work.blocks[block] + slot % Blocks::kValueTerms * slot_bytes +
                                     dim_bytes};
      // The passes over one block prefetch the next from front to back.
      uintptr_t upcoming = AddressOf(work.upcoming[block]) + dim_bytes * Blocks::kValueTerms;
      for (const float* weight = work.scores + slot; weight != work.scores + end; ++weight) {
        if constexpr (Blocks::kTerm == Term::kFloat) Prefetch<kTileBytes>(upcoming);
        tile.template Step<kChunkSlots>(weight, values);
        values.first += slot_bytes;
        upcoming += kTileBytes;
      }
      slot = end;
    }
    tile.StoreTo(sums + dim, padded_dim);
  }
  if constexpr (kVectors > 1) {
    if (dim < padded_dim) WeighTile<Blocks, kRows, kVectors / 2>(work, sums, padded_dim, dim);
  }
}

template <class Blocks, int kRows = kMaxTileQueries>
HWY_INLINE void WeighRows(int num_rows, const ChunkWork& work, float* sums, int padded_dim) {
  if (work.slots.empty()) return;
  if (num_rows == kRows) return WeighTile<Blocks, kRows>(work, sums, padded_dim);
  if constexpr (kRows > 1) WeighRows<Blocks, kRows - 1>(num_rows, work, sums, padded_dim);
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
