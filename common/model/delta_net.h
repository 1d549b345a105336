#pragma once

#include <memory>

#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/token_mixer.h"

namespace kvrelay {

// The Gated DeltaNet that a recurrent layer has in place of attention. kernels/recurrence.h
// describes its core. Each head's result then passes through a norm, and is multiplied by the SiLU
// of a gate.
class DeltaNet final : public TokenMixer {
 public:
  // `model` must outlive the module.
  DeltaNet(const DecoderConfig& model, int layer, WeightPlan& plan);

  void Reserve(Workspace& workspace, int num_rows) const override;
  void Store(Workspace& workspace, const BranchInput& input) const override;
  Rows Mix(Workspace& workspace, int num_rows) const override;
  void Output(Workspace& workspace, Rows mixed, WriteMode mode, Rows out) const override;
  DType output_type() const override { return out_.output_type(); }

 private:
  Rows Projected(Workspace& workspace, int num_rows) const;

  const DeltaNetConfig& config_;
  const int layer_;
  Linear in_;  // Gives the channels, the result's gates, and the recurrence's gates.
  Norm norm_;
  Linear out_;
  std::unique_ptr<Buffer> conv_;
  std::unique_ptr<Buffer> log_rate_;
  std::unique_ptr<Buffer> decay_bias_;
};

}  // namespace kvrelay
