#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/model/config.h"
#include "common/model/expert_branch.h"
#include "common/model/feed_forward.h"
#include "common/model/layer_inputs.h"
#include "common/model/modules.h"
#include "common/model/token_mixer.h"
#include "common/model/workspace.h"

namespace kvrelay {

// One layer: it builds the modules that its LayerConfig names, and joins them to the residual
// stream through its norms. A pass calls Store() and then Finish(), which it may leave out if it
// wants only the layer's KV or state.
class DecoderLayer {
 public:
  // `model` must outlive the layer.
  DecoderLayer(const DecoderConfig& model, int index, WeightPlan& plan);

  // Empty for a dense layer. Call it once the weights are loaded.
  ExpertLayer DescribeExperts() const {
    return experts_ ? experts_->experts().Describe() : ExpertLayer();
  }

  const TokenMixer& mixer() const { return *mixer_; }

  // Allocates the scratch memory for passes of up to `num_rows`.
  void Reserve(Workspace& workspace, int num_rows) const;

  // `stream` is [rows of the batch, DecoderConfig::stream_size()].
  void Store(Workspace& workspace, Rows stream) const;

  // Adds every branch to the residual stream. If `kept_rows` is not empty, only those rows are
  // finished, and they move to the front of `stream`. They must ascend. Returns their residual
  // stream.
  Rows Finish(Workspace& workspace, Rows stream, std::span<const int32_t> kept_rows = {}) const;

 private:
  // Adds the branches that all models have.
  void AddBranches(Workspace& workspace, Rows mixed, Rows hidden) const;

  const Block block_;
  const int hidden_size_;
  const float residual_scale_;
  const std::unique_ptr<const TokenMixer> mixer_;
  // It has one of these two.
  std::optional<FeedForward> feed_forward_;
  std::optional<ExpertBranch> experts_;
  // The block decides which of these are present.
  std::optional<Norm> attention_norm_;
  std::optional<Norm> feed_forward_norm_;
  std::optional<Norm> attention_out_norm_;
  std::optional<Norm> feed_forward_out_norm_;
  std::optional<LayerInputBranch> input_branch_;
  std::vector<float> scalar_;  // One element, or none.
};

}  // namespace kvrelay
