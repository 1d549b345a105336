// Gemma 4's per-layer embeddings. Each token has a small input for each layer, which is made before
// the first layer runs, and travels beside the residual stream: see DecoderConfig::stream_size().
#pragma once

#include <memory>

#include "common/model/batch.h"
#include "common/model/config.h"
#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// Makes all layers' inputs, from a table of their own and from the tokens' ordinary embeddings.
class LayerInputs {
 public:
  LayerInputs(const DecoderConfig& model, WeightPlan& plan);

  // `out` is [rows of the batch, num_layers * LayerInputsConfig::size].
  void Make(Backend& backend, const Batch& batch, Rows embeddings, Rows out) const;

 private:
  const int size_;
  std::unique_ptr<Matrix> table_;
  Linear projection_;
  Norm norm_;
};

// The third branch of a layer: a small gated MLP, whose gate multiplies the layer's own input.
class LayerInputBranch {
 public:
  LayerInputBranch(const DecoderConfig& model, int layer, WeightPlan& plan);

  // Allocates the scratch memory for passes of up to `num_rows`.
  void Reserve(Workspace& workspace, int num_rows) const;

  // Adds the branch's result to the residual stream in `stream`.
  void Add(Workspace& workspace, Rows stream) const;

 private:
  const int first_col_;
  const Activation activation_;
  Linear gate_;
  Linear out_;
  Norm out_norm_;
};

}  // namespace kvrelay
