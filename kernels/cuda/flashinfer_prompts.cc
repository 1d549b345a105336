#include "kernels/cuda/flashinfer_prompts.h"

#include <algorithm>

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

// The kernel loads and stores 16 bytes at a time, without a check.
bool IsUsableAs(DType dtype, const Rows& rows) {
  return rows.dtype == dtype && reinterpret_cast<uintptr_t>(rows.data) % kAccessBytes == 0 &&
         rows.stride * SizeOf(dtype) % kAccessBytes == 0;
}

}  // namespace

int FlashInferPrompts::TilesIn(int num_rows) const {
  const int64_t num_queries = int64_t{num_rows} * (spec_.num_heads / spec_.num_kv_heads);
  return static_cast<int>(DivideUp(num_queries, kFlashInferTileQueries));
}

void FlashInferPrompts::Reserve(const PassLimits& limits) {
  const auto has_our_heads = [&](const AttentionShape& shape) {
    return shape.num_heads == spec_.num_heads && shape.num_kv_heads == spec_.num_kv_heads &&
           shape.head_dim == spec_.head_dim;
  };
  if (!Supports(spec_) || limits.num_rows < kMinRows ||
      std::ranges::none_of(stream_.features().flashinfer_shapes, has_our_heads)) {
    return;
  }
  // Each sequence that is taken may end in a partial tile.
  const int max_tiles = TilesIn(limits.num_rows) + limits.num_rows / kMinRows;
  const int max_sequences = std::max(limits.num_rows, limits.num_sequences);
  device_lists_.Fix<int32_t>(int64_t{3} * (max_sequences + 1 + max_tiles));
  converted_queries_.Fix<uint16_t>(int64_t{limits.num_rows} * converted_stride());
  converted_out_.Fix<uint16_t>(int64_t{limits.num_rows} * width());
}

bool FlashInferPrompts::MayServe(const KvGeometry& geometry) const {
  const AttentionShape shape{spec_.num_heads, spec_.num_kv_heads, spec_.head_dim,
                             geometry.page_size, geometry.dtype};
  return Supports(spec_) && !geometry.layout.has_extents() &&
         std::ranges::count(stream_.features().flashinfer_shapes, shape) > 0;
}

void FlashInferPrompts::Plan(const PagedBatch& batch, const KvGeometry& geometry, bool may_replay) {
  sequences_.clear();
  if (may_replay || !MayServe(geometry)) return;
  // The kernel numbers the slots of all the page tables together, in 32 bits.
  if (std::ssize(batch.kv_indices) * geometry.page_size > INT32_MAX) return;
  ChooseSequences(batch, geometry.page_size);
  if (sequences_.empty()) return;
  first_row_ = batch.qo_indptr[sequences_.front()];
  end_row_ = batch.qo_indptr[sequences_.back() + 1];
  call_ = {.dtype = geometry.dtype,
           .num_heads = spec_.num_heads,
           .num_kv_heads = spec_.num_kv_heads,
           .head_dim = spec_.head_dim,
           .score_scale = spec_.score_scale,
           .page_size = geometry.page_size};
  UploadLists(batch);
}

bool FlashInferPrompts::Takes(int sequence) const {
  return std::ranges::binary_search(sequences_, sequence);
}

// One block reads all the KV of its tile, so the blocks must be enough to fill the device. A chunk
// with a long history must fill it alone, or its few blocks would run long after all the others.
void FlashInferPrompts::ChooseSequences(const PagedBatch& batch, int page_size) {
  int total_blocks = 0;
  for (int s = 0; s < std::ssize(batch.kv_last_page_len); ++s) {
    const int num_rows = batch.qo_indptr[s + 1] - batch.qo_indptr[s];
    // If a sequence has a draft tree, its last row masks something.
    if (num_rows < kMinRows || batch.HiddenFrom(batch.qo_indptr[s + 1] - 1) != 0) continue;
    const int num_full_pages = batch.kv_indptr[s + 1] - batch.kv_indptr[s] - 1;
    const int num_past = num_full_pages * page_size + batch.kv_last_page_len[s] - num_rows;
    const int num_blocks = TilesIn(num_rows) * spec_.num_kv_heads;
    if (num_past > num_rows && num_blocks < num_processors_) continue;
    sequences_.push_back(s);
    total_blocks += num_blocks;
  }
  if (total_blocks < num_processors_) sequences_.clear();
}

void FlashInferPrompts::UploadLists(const PagedBatch& batch) {
  const auto tiles_of = [&](int s) { return TilesIn(batch.qo_indptr[s + 1] - batch.qo_indptr[s]); };
  lists_.clear();
  for (const auto list : {batch.qo_indptr, batch.kv_indptr, batch.kv_last_page_len}) {
    lists_.insert(lists_.end(), list.begin(), list.end());
  }
  for (const int s : sequences_) {
    lists_.insert(lists_.end(), tiles_of(s), s);
    call_.num_tiles += tiles_of(s);
  }
  // Blocks start in order, and a later tile has more KV to read, so it goes first.
  for (const int s : sequences_) {
    for (int tile = tiles_of(s) - 1; tile >= 0; --tile) lists_.push_back(tile);
  }
  lists_.insert(lists_.end(), call_.num_tiles, 0);
  lists_.push_back(1);

  call_.num_sequences = static_cast<int>(batch.kv_last_page_len.size());
  call_.qo_indptr = uploader_.Send<int32_t>(lists_, device_lists_);
  call_.kv_indptr = call_.qo_indptr + batch.qo_indptr.size();
  call_.kv_last_page_len = call_.kv_indptr + batch.kv_indptr.size();
  call_.tile_sequences = call_.kv_last_page_len + call_.num_sequences;
  call_.tile_indices = call_.tile_sequences + call_.num_tiles;
  call_.kv_chunk_indices = call_.tile_indices + call_.num_tiles;
  call_.kv_chunk_size = call_.kv_chunk_indices + call_.num_tiles;
}

void FlashInferPrompts::Launch(const AttentionView& view) {
  if (sequences_.empty()) return;
  const auto in_scratch = [&](Scratch& scratch, int stride) {
    return Rows{scratch.Get<uint16_t>(int64_t{end_row_} * stride), end_row_, width(), stride,
                call_.dtype};
  };
  const auto taken = [&](const Rows& rows) {
    return rows.Slice(first_row_, end_row_ - first_row_).Columns(0, width());
  };
  Rows queries = view.queries;
  if (!IsUsableAs(call_.dtype, queries)) {
    queries = in_scratch(converted_queries_, converted_stride());
    LaunchConversion(taken(view.queries), taken(queries), stream_);
  }
  const bool writes_in_place = IsUsableAs(call_.dtype, view.out) && view.out.stride == width();
  const Rows out = writes_in_place ? view.out : in_scratch(converted_out_, width());

  // A page holds its keys, and then its values.
  const int64_t page_elements = view.kv.page_heads() * spec_.head_dim;
  call_.keys = view.kv.heads.elements;
  call_.values = view.kv.heads.elements + page_elements / 2 * SizeOf(call_.dtype);
  call_.page_stride = page_elements * view.kv.page_stride;
  call_.kv_indices = const_cast<PageId*>(view.pages);  // FlashInfer's types have no const.
  call_.window_left = view.window > 0 ? view.window - 1 : -1;
  call_.queries = queries.data;
  call_.query_stride = static_cast<int>(queries.stride);
  call_.out = out.data;
  Check(LaunchFlashInfer(call_, stream_.get()), "FlashInfer's kernel");
  if (!writes_in_place) LaunchConversion(taken(out), taken(view.out), stream_);
}

}  // namespace kvrelay::cuda
