#pragma once

#include <memory>
#include <optional>
#include <span>

#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The attention module of one layer. A pass calls StoreKv(), Attend() and Output() in this order.
class SelfAttention {
 public:
  // `model` must outlive the module.
  SelfAttention(const DecoderConfig& model, int layer, WeightPlan& plan);

  // The score of each head's sink, if it has any. Call this once the weights are loaded.
  std::span<const float> DownloadSinks(Backend& backend) const;

  // Allocates the scratch memory for passes of up to `num_rows`.
  void Reserve(Workspace& workspace, int num_rows) const;

  // Computes queries, keys and values from `input`, and writes the keys and values to
  // the cache. The queries stay in the workspace.
  void StoreKv(Workspace& workspace, const BranchInput& input) const;

  // Returns the heads' results, [num_rows, num_heads * head_dim].
  Rows Attend(Workspace& workspace, int num_rows) const;

  // Projects any rows of those results to the width of the residual stream.
  void Output(Workspace& workspace, Rows attended, WriteMode mode, Rows out) const;

 private:
  const AttentionConfig& config_;
  const int layer_;
  Linear qkv_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  Linear out_;
  std::unique_ptr<Buffer> sinks_;
};

// Describes the attention of all of a model's layers to a back end. The layers may differ in their
// window and their RoPE, and must agree in the rest, because a KvStore has one geometry. Sinks are
// weights, and so are left out.
AttentionSpec AttentionSpecOf(const DecoderConfig& config);

}  // namespace kvrelay
