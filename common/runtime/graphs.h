#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "common/model/batch.h"
#include "kernels/backend.h"

namespace kvrelay {

// A captured graph of the decode step for each small batch size. On a GPU such a step is so short
// that launching its kernels one by one would take longer than running them.
class DecodeGraphs {
 public:
  // Replaces all graphs. Calls `capture` with a decode batch of each size up to `max_rows`, or up
  // to the largest size that gains from a graph. It stops once `capture` returns null.
  void Capture(const KvStore& store, int max_rows,
               absl::FunctionRef<std::unique_ptr<Graph>(const Batch&)> capture);

  // The graph that can run `batch` over `store`, or null if there is none.
  Graph* Find(const Batch& batch, const KvStore& store) const;

  // The number of batch sizes that have a graph.
  int size() const { return static_cast<int>(graphs_.size()); }
  // Drops the graphs of batches with more rows.
  void Limit(int max_rows) { graphs_.resize(std::min(max_rows, size())); }

 private:
  const KvStore* store_ = nullptr;
  std::vector<std::unique_ptr<Graph>> graphs_;  // Element i is for batches of i + 1 rows.
};

}  // namespace kvrelay
