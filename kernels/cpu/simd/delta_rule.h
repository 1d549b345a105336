// The update of a Recurrence's matrices. Each lane is one column, and sums over the key's
// dimensions in order, so neither the width of a vector nor that of a strip can change a bit.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/recurrence_tasks.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

// This is added to each element as it decays. An element that no token writes would otherwise sink
// to a denormal and stay there, and many processors are a hundred times slower on those. The
// addition is free, because it only turns a product into a multiply-add.
inline constexpr float kStateFloor = 0x1p-60F;

// The columns whose sums fit the registers together: a strip, or half of one in narrow vectors.
inline constexpr int kBandVectors = std::min(4, kStripColumns / kLanes);
inline constexpr int kBandColumns = kBandVectors * kLanes;
inline constexpr int kBandBytes = kBandColumns * sizeof(float);

// Where the kBandColumns columns of a band lie.
template <class Float>
struct Band {
  Float* data;
  int64_t stride;
};

// One float for each column of a band.
struct BandRow {
  HWY_INLINE BandRow() {
    KVRELAY_UNROLL
    for (Vec& vector : at) vector = hn::Zero(kFloats);
  }

  Vec at[kBandVectors];
};

// Returns Sᵀ key, and prefetches as many bytes as it reads from `ahead` on.
template <class Fma>
HWY_INLINE BandRow Recall(Band<const float> from, const float* key, int key_dim, uintptr_t ahead) {
  BandRow sums;
  for (int k = 0; k < key_dim; ++k, from.data += from.stride, ahead += kBandBytes) {
    Prefetch<kBandBytes, CacheLevel::kSecond>(ahead);
    KVRELAY_UNROLL
    for (int v = 0; v < kBandVectors; ++v) {
      sums.at[v] = Fma::MulAdd(Load(from.data + v * kLanes), Splat(key[k]), sums.at[v]);
    }
  }
  return sums;
}

// Applies the token in `row` to the band that starts at `column` of the strip, and writes its
// output. `recalled` is Recall() of its key. If kHasNext, it becomes that of the next token's key,
// which spares that token a pass over the band.
template <class Fma, bool kHasNext>
HWY_INLINE void ApplyToken(const StripTask& task, int row, int column, Band<const float> from,
                           Band<float> to, BandRow& recalled) {
  const int key_dim = task.key_dim, num_columns = task.out.num_cols - column;
  const float* const query = task.queries + int64_t{row} * key_dim;
  const float* const key = task.keys + int64_t{row} * key_dim;
  const float* const value = task.values + int64_t{row} * task.value_dim + column;
  const Vec decay = Splat(*task.decays.row(row)), strength = Splat(*task.strengths.row(row));
  BandRow change, out, next;
  KVRELAY_UNROLL
  for (int v = 0; v < kBandVectors; ++v) {
    if (v * kLanes >= num_columns) break;
    const Vec wanted = LoadUpTo(value + v * kLanes, num_columns - v * kLanes);
    change.at[v] = hn::Mul(strength, hn::Sub(wanted, hn::Mul(decay, recalled.at[v])));
  }
  if (kHasNext) Prefetch<kBandBytes>(AddressOf(value + task.value_dim));
  for (int k = 0; k < key_dim; ++k, from.data += from.stride, to.data += to.stride) {
    const Vec key_k = Splat(key[k]), query_k = Splat(query[k]);
    const Vec next_key_k = Splat(kHasNext ? key[key_dim + k] : 0);
    KVRELAY_UNROLL
    for (int v = 0; v < kBandVectors; ++v) {
      const Vec decayed = Fma::MulAdd(Load(from.data + v * kLanes), decay, Splat(kStateFloor));
      const Vec element = Fma::MulAdd(key_k, change.at[v], decayed);
      Store(element, to.data + v * kLanes);
      out.at[v] = Fma::MulAdd(element, query_k, out.at[v]);
      if (kHasNext) next.at[v] = Fma::MulAdd(element, next_key_k, next.at[v]);
    }
  }
  KVRELAY_UNROLL
  for (int v = 0; v < kBandVectors; ++v) {
    recalled.at[v] = next.at[v];
    if (v * kLanes >= num_columns) continue;
    StoreUpTo(out.at[v], task.out.row(row) + column + v * kLanes, num_columns - v * kLanes);
  }
}

// Between the first token and the last, the band is in scratch memory. In the state, its rows lie
// so far apart that they would compete for a few sets of the cache.
template <class Fma>
void ApplyTokens(const StripTask& task, Range rows, int column, Band<const float> from,
                 Band<float> to, uintptr_t ahead) {
  BandRow recalled =
      Recall<Fma>(from, task.keys + int64_t{rows.begin} * task.key_dim, task.key_dim, ahead);
  for (int row = rows.begin; row < rows.end - 1; ++row) {
    ApplyToken<Fma, true>(task, row, column, from, {task.strip, kBandColumns}, recalled);
    from = {task.strip, kBandColumns};
  }
  ApplyToken<Fma, false>(task, rows.end - 1, column, from, to, recalled);
}

inline void CopyBand(Band<const float> from, Band<float> to, int num_rows, int num_columns) {
  for (int k = 0; k < num_rows; ++k) {
    std::memmove(to.data + k * to.stride, from.data + k * from.stride, num_columns * sizeof(float));
  }
}

template <class Fma>
void UpdateBand(const StripTask& task, const HostRun& run, int column) {
  const int num_columns = std::min(kBandColumns, task.out.num_cols - column);
  const Band<float> to = {run.to + task.state_offset + column, task.value_dim};
  Band<const float> from = {task.zeros, 0};
  if (run.from != nullptr) from = {run.from + task.state_offset + column, task.value_dim};
  if (run.rows.empty()) return CopyBand(from, to, task.key_dim, num_columns);

  const uintptr_t ahead = AddressOf(run.from != nullptr ? from.data : to.data) +
                          (task.prefetch_offset + int64_t{column} * task.key_dim) * sizeof(float);
  if (num_columns == kBandColumns) return ApplyTokens<Fma>(task, run.rows, column, from, to, ahead);
  // The last columns of a matrix are padded with zeros.
  const Band<float> padded = {task.strip, kBandColumns};
  std::fill_n(padded.data, task.key_dim * kBandColumns, 0.0F);
  CopyBand(from, padded, task.key_dim, num_columns);
  ApplyTokens<Fma>(task, run.rows, column, {padded.data, padded.stride}, padded, ahead);
  CopyBand({padded.data, padded.stride}, to, task.key_dim, num_columns);
}

template <class Fma>
void UpdateStrip(const StripTask& task) {
  for (int column = 0; column < task.out.num_cols; column += kBandColumns) {
    for (const HostRun& run : task.runs) UpdateBand<Fma>(task, run, column);
  }
}

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
