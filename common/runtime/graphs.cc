#include "common/runtime/graphs.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kvrelay {
namespace {

// A step with more rows takes so long that the cost of its launches does not matter.
constexpr int kMaxGraphRows = 128;

}  // namespace

void DecodeGraphs::Capture(const KvStore& store, int max_rows,
                           absl::FunctionRef<std::unique_ptr<Graph>(const Batch&)> capture) {
  graphs_.clear();
  store_ = &store;
  Batch batch(store.geometry().page_size);
  const int32_t zero[] = {0};
  for (int num_rows = 1; num_rows <= std::min(max_rows, kMaxGraphRows); ++num_rows) {
    batch.Add(/*tokens=*/zero, /*num_past=*/0, /*pages=*/zero, /*wants_logits=*/true);
    batch.AddStateRun({.num_rows = 1, .to = 0});  // Only a hybrid reads it.
    std::unique_ptr<Graph> graph = capture(batch);
    if (!graph) return;
    graphs_.push_back(std::move(graph));
  }
}

Graph* DecodeGraphs::Find(const Batch& batch, const KvStore& store) const {
  const size_t num_rows = batch.tokens().size();
  if (!batch.layers().is_all()) return nullptr;
  if (&store != store_ || num_rows == 0 || num_rows > graphs_.size()) return nullptr;
  // Backend::Capture() explains which batches a graph can follow.
  const PagedBatch paged = batch.paged();
  const bool is_decode = batch.logit_rows().size() == num_rows &&
                         (paged.kv_last_page_len.size() == num_rows || !paged.tree_masks.empty());
  return is_decode ? graphs_[num_rows - 1].get() : nullptr;
}

}  // namespace kvrelay
