#include "common/model/batch.h"

#include <bit>

#include "common/base/check.h"
#include "common/base/units.h"

namespace kvrelay {

void Batch::Clear() {
  SetLayers({}, {});
  tokens_.clear();
  token_lookup_ = nullptr;
  embedded_rows_.clear();
  embeddings_.clear();
  logit_rows_.clear();
  positions_.clear();
  qo_indptr_.resize(1);
  kv_indptr_.resize(1);
  kv_indices_.clear();
  window_indices_.clear();
  kv_last_page_len_.clear();
  run_indptr_.resize(1);
  runs_.clear();
  tree_masks_.clear();
  long_rows_.clear();
}

void Batch::Add(std::span<const Token> tokens, int num_past, std::span<const PageId> pages,
                bool wants_logits) {
  KVRELAY_CHECK(!tokens.empty() && num_past >= 0);
  const int length = num_past + static_cast<int>(tokens.size());
  const int num_pages = static_cast<int>(CeilDiv(length, page_size_));
  KVRELAY_CHECK(pages.size() >= num_pages);

  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int position = num_past; position < length; ++position) positions_.push_back(position);
  const auto num_rows = static_cast<int32_t>(tokens_.size());
  if (wants_logits) logit_rows_.push_back(num_rows - 1);
  qo_indptr_.push_back(num_rows);

  // Pages reserved for later tokens are left out: attention finds the length from the table.
  kv_indices_.insert(kv_indices_.end(), pages.begin(), pages.begin() + num_pages);
  kv_indptr_.push_back(static_cast<int32_t>(kv_indices_.size()));
  kv_last_page_len_.push_back(length - (num_pages - 1) * page_size_);
  run_indptr_.push_back(static_cast<int32_t>(runs_.size()));
}

void Batch::SetWindowPages(std::span<const PageId> pages) {
  if (pages.empty()) return;
  KVRELAY_CHECK(std::ssize(window_indices_) == kv_indptr_.end()[-2]);
  pages = pages.first(kv_indices_.size() - window_indices_.size());
  // A kernel may touch slots that it does not attend to, so every entry must name a page that has
  // memory.
  const PageId last = pages.back();
  KVRELAY_CHECK(last >= 0);
  for (const PageId page : pages) window_indices_.push_back(page < 0 ? last : page);
}

void Batch::AddStateRun(StateRun run) {
  run.first_row += qo_indptr_.end()[-2];
  runs_.push_back(run);
  ++run_indptr_.back();
}

void Batch::WantLogits(int count) {
  for (int row = qo_indptr_.back() - count; row < qo_indptr_.back(); ++row)
    logit_rows_.push_back(row);
}

void Batch::UseLongFactors() {
  long_rows_.resize(qo_indptr_.end()[-2], 0);
  long_rows_.resize(qo_indptr_.back(), 1);
}

void Batch::SetParent(int row, int parent) {
  tree_masks_.resize(row + 1);
  const int distance = row - parent;
  KVRELAY_CHECK(distance > 0 && distance + std::bit_width(tree_masks_[parent]) < kMaxTreeRows);
  tree_masks_[row] = tree_masks_[parent] << distance | ((1U << (distance - 1)) - 1);
  positions_[row] = positions_[parent] + 1;
}

void Batch::SetEmbedding(int row, std::span<const float> embedding) {
  tokens_[row] = 0;  // Any valid id will do, since its embedding is overwritten.
  embedded_rows_.push_back(row);
  embeddings_.insert(embeddings_.end(), embedding.begin(), embedding.end());
}

}  // namespace kvrelay
