// The kernels, as functions that queue them. All pointers are to device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

void LaunchNormalize(const Norm& norm, Rows x, Rows out, const Stream& stream);
void LaunchActivate(Activation activation, Rows x, Rows multiplier, const Stream& stream);
void LaunchSelectRows(Rows x, const int32_t* indices, Rows out, const Stream& stream);
// Adds `bias` to each row, or overwrites it with that.
void LaunchBias(const float* bias, WriteMode mode, Rows out, const Stream& stream);
// To dense rows of a float type.
void LaunchNarrow(Rows x, DType dtype, void* out, const Stream& stream);

// Weights [num_rows, num_cols]: row after row in `dtype`, or in the blocks of quantized.h.
struct MatrixView {
  const std::byte* data = nullptr;
  int num_rows = 0;
  int num_cols = 0;
  DType dtype = DType::kF32;
  WeightFormat format = WeightFormat::kAsStored;
};

void LaunchEmbed(const MatrixView& table, const int32_t* ids, WriteMode mode, Rows out,
                 const Stream& stream);
// Some rows of quantised weights, as dense bf16.
void LaunchDequantize(const MatrixView& weights, int first_row, int num_rows, void* out,
                      const Stream& stream);
// For a few rows of `x`. Nothing rounds them.
void LaunchQuantizedProduct(Rows x, const MatrixView& weights, const float* bias, WriteMode mode,
                            Rows out, const Stream& stream);

// Heads of one type, one after another. Int8 ones have a scale each.
struct Heads {
  std::byte* elements = nullptr;
  float* scales = nullptr;
  DType dtype = DType::kF32;
  int head_dim = 0;
};

// One layer of a pool: [page][keys, values][slot][head].
struct KvLayer {
  Heads heads;
  int num_heads = 0;
  int page_size = 0;

  constexpr int64_t HeadIndex(const PageId* pages, int slot, bool is_value, int head) const {
    const int64_t sheet = int64_t{pages[slot / page_size]} * 2 + is_value;
    return (sheet * page_size + slot % page_size) * num_heads + head;
  }
};

// Between the slots [first, first + count) and `block`, which is [keys, values][count][head].
void LaunchExchange(const KvLayer& layer, const PageId* pages, int first, int count,
                    const Heads& block, bool gathers, const Stream& stream);
// `first_layer` is followed by the others, each of `num_pages`.
void LaunchCopyPage(const KvLayer& first_layer, int num_layers, int num_pages, PageId from,
                    PageId to, const Stream& stream);

// One row of a batch.
struct RowPlace {
  int32_t first_page;  // where its sequence's table begins
  int32_t slot;
  int32_t position;
};

// Consecutive rows of one sequence, and some of their queries for one KV head, counted row by row.
struct QueryTile {
  int32_t first_row;
  int32_t first_query;
  int32_t num_queries;
};

inline constexpr int kTileQueries = 64;
inline constexpr int kMaxHeadDim = 256;

struct AttentionView {
  KvLayer kv;
  const PageId* pages = nullptr;
  const RowPlace* rows = nullptr;
  int num_heads = 0;  // of queries
  float score_scale = 0;
  int window = 0;
  Rows queries;
  Rows out;

  constexpr int group_size() const { return num_heads / kv.num_heads; }
  constexpr int FirstSeenBy(int slot) const {
    return window > 0 && slot >= window ? slot + 1 - window : 0;
  }
};

struct RopeView {
  const float* frequencies = nullptr;
  int num_frequencies = 0;
  float magnitude = 1;
  int exact_from = 0;
};

// Fills `turns`, [num_rows][cosines, sines][num_frequencies].
void LaunchRopeTurns(const RopeView& rope, const RowPlace* rows, int num_rows, float* turns,
                     const Stream& stream);
// `view.queries` are whole rows of queries, keys and values.
void LaunchRotateAndStore(const AttentionView& view, const float* turns, int num_frequencies,
                          const Stream& stream);

// Attention in f32 for the rows in `list`, each cut into `num_splits` along its sequence.
int64_t SplitScratchFloats(int num_rows, int num_heads, int head_dim, int num_splits);
void LaunchSplitAttention(const AttentionView& view, const int32_t* list, int num_rows,
                          int num_splits, float* scratch, const Stream& stream);

// Attention on the tensor cores.
bool HasTiledAttention(int head_dim, DType dtype);
void LaunchTiledAttention(const AttentionView& view, const QueryTile* tiles, int num_tiles,
                          const Stream& stream);

}  // namespace kvrelay::cuda
