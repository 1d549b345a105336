#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/model/config.h"
#include "common/model/experts.h"
#include "common/model/feed_forward.h"
#include "common/model/modules.h"
#include "common/model/self_attention.h"
#include "common/model/workspace.h"

namespace kvrelay {

// One layer: it builds the modules that its LayerConfig names, and joins them to the residual
// stream through its norms. A pass calls StoreKv() and then Finish(), which it may leave out if it
// wants only the layer's KV.
class DecoderLayer {
 public:
  // `model` must outlive the layer.
  DecoderLayer(const DecoderConfig& model, int index, WeightPlan& plan);

  // Empty for a dense layer. Call it once the weights are loaded.
  ExpertLayer DescribeExperts() const { return experts_ ? experts_->Describe() : ExpertLayer(); }

  const SelfAttention& attention() const { return attention_; }

  // Allocates the scratch memory for passes of up to `num_rows`.
  void Reserve(Workspace& workspace, int num_rows) const;

  // `hidden` is the residual stream, [rows of the batch, hidden_size].
  void StoreKv(Workspace& workspace, Rows hidden) const;

  // Attends, and adds both branches to the stream. If `kept_rows` is not empty, only those rows are
  // finished, and they move to the front of `hidden`. They must ascend. Returns the finished rows.
  Rows Finish(Workspace& workspace, Rows hidden, std::span<const int32_t> kept_rows = {}) const;

 private:
  const Block block_;
  const int hidden_size_;
  const float residual_scale_;
  SelfAttention attention_;
  // It has one of these two.
  std::optional<FeedForward> feed_forward_;
  std::optional<Experts> experts_;
  // The block decides which of these are present.
  std::optional<Norm> attention_norm_;
  std::optional<Norm> feed_forward_norm_;
  std::optional<Norm> attention_out_norm_;
  std::optional<Norm> feed_forward_out_norm_;
};

}  // namespace kvrelay
