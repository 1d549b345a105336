#pragma once

#include <memory>
#include <optional>
#include <span>

#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/token_mixer.h"

namespace kvrelay {

// The attention module of one layer.
class SelfAttention final : public TokenMixer {
 public:
  // `model` must outlive the module.
  SelfAttention(const DecoderConfig& model, int layer, WeightPlan& plan);

  std::span<const float> DownloadSinks(Backend& backend) const override;
  void Reserve(Workspace& workspace, int num_rows) const override;
  void Store(Workspace& workspace, const BranchInput& input) const override;
  Rows Mix(Workspace& workspace, int num_rows) const override;
  void Output(Workspace& workspace, Rows mixed, WriteMode mode, Rows out) const override;
  DType output_type() const override { return out_.output_type(); }

 private:
  // Each row has the queries, and then whichever of keys, values and gates the layer has.
  Rows Projected(Workspace& workspace, int num_rows) const;
  Rows Attended(Workspace& workspace, int num_rows) const;

  const AttentionConfig& config_;
  const int layer_;
  const float epsilon_;
  Linear qkv_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  Linear out_;
  std::unique_ptr<Buffer> sinks_;
};

}  // namespace kvrelay
