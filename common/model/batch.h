#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/model/layer_range.h"
#include "kernels/views.h"

namespace kvrelay {

// The input of one forward pass: some new tokens of each of several sequences.
class Batch {
 public:
  explicit Batch(int page_size) : page_size_(page_size) {}

  // Empties the batch and keeps its memory.
  void Clear();

  // Adds `tokens`, which follow the `num_past` tokens that a sequence has in the cache. `pages` is
  // its page table, with room for them. With `wants_logits`, its last token gets a row of logits.
  void Add(std::span<const Token> tokens, int num_past, std::span<const PageId> pages,
           bool wants_logits);

  // Gives the last sequence other pages in the layers with a sliding window. Those that lie behind
  // the window of its first row may be negative. Call it for all sequences, or for none.
  void SetWindowPages(std::span<const PageId> pages);

  // Asks for the logits of the last `count` rows, none of which may have been asked for yet.
  void WantLogits(int count);

  // In a hybrid, each sequence needs runs that cover its rows. This adds one to the last sequence,
  // and counts `first_row` from that sequence's first.
  void AddStateRun(StateRun run);

  // Makes the last sequence's rows use LongRoPE's long factors.
  void UseLongFactors();

  // Makes `row` a child of `parent`, an earlier row of its sequence, in a tree of drafts. It gets
  // the position after its parent's, and attends only to its ancestors. Call this in order of rows.
  void SetParent(int row, int parent);

  // By default a row's position is its slot, and its input is its token's embedding.
  void SetPosition(int row, int position) { positions_[row] = position; }
  void SetEmbedding(int row, std::span<const float> embedding);

  // Makes tokens() indices into `list`, which is in device memory, as Sampler::Start() returns it.
  void SetTokenLookup(const Token* list) { token_lookup_ = list; }

  // Limits the pass to `layers`. `residuals` is [rows, hidden_size] in host memory. The pass starts
  // from it unless it has the first layer, and leaves its result there unless it has the last.
  void SetLayers(LayerRange layers, std::span<float> residuals) {
    layers_ = layers;
    residuals_ = residuals;
  }

  LayerRange layers() const { return layers_; }
  std::span<float> residuals() const { return residuals_; }
  std::span<const Token> tokens() const { return tokens_; }
  const Token* token_lookup() const { return token_lookup_; }
  std::span<const int32_t> embedded_rows() const { return embedded_rows_; }
  // [embedded_rows().size(), hidden_size]
  std::span<const float> embeddings() const { return embeddings_; }
  // Ascending indices into tokens().
  std::span<const int32_t> logit_rows() const { return logit_rows_; }
  PagedBatch paged() const {
    return {positions_,        qo_indptr_,  kv_indptr_, kv_indices_,
            kv_last_page_len_, tree_masks_, long_rows_};
  }
  // The same for the layers with a sliding window.
  PagedBatch windowed() const {
    PagedBatch batch = paged();
    if (!window_indices_.empty()) batch.kv_indices = window_indices_;
    return batch;
  }
  StateBatch states() const { return {run_indptr_, runs_}; }

 private:
  int page_size_;
  LayerRange layers_;
  std::span<float> residuals_;
  std::vector<Token> tokens_;
  const Token* token_lookup_ = nullptr;
  std::vector<int32_t> embedded_rows_;
  std::vector<float> embeddings_;
  std::vector<int32_t> logit_rows_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> qo_indptr_ = {0};
  std::vector<int32_t> kv_indptr_ = {0};
  std::vector<PageId> kv_indices_;
  std::vector<PageId> window_indices_;  // Like `kv_indices_`, or empty.
  std::vector<int32_t> kv_last_page_len_;
  std::vector<int32_t> run_indptr_ = {0};
  std::vector<StateRun> runs_;
  std::vector<uint32_t> tree_masks_;  // Up to the last row that was given a parent.
  std::vector<uint8_t> long_rows_;    // Up to the last row with long factors.
};

}  // namespace kvrelay
