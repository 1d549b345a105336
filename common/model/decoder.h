#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>

#include "common/base/token.h"
#include "common/model/batch.h"
#include "common/model/config.h"
#include "common/model/decoder_layer.h"
#include "common/model/layer_inputs.h"
#include "common/model/modules.h"
#include "common/model/weight_plan.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The weights and the arithmetic of every supported architecture. It does not know which device
// holds which weights: each method is given the back end that holds those it uses, and only issues
// ops there. common/runtime/placed_decoder.h makes a Model of it.
class Decoder {
 public:
  // The decoder can be used once every request that it adds to `plan` has been filled.
  Decoder(DecoderConfig config, WeightPlan& plan);

  const DecoderConfig& config() const { return config_; }

  // Writes the embeddings of `tokens` to `out`, scaled if the model scales them. `lookup` is as in
  // EmbedOp. This method and the next are only for the first rank.
  void EmbedTokens(Backend& backend, std::span<const Token> tokens, Rows out,
                   const Token* lookup = nullptr) const;

  // Writes the input of the first layer to `stream`, [rows of the batch, stream_size()].
  void EmbedBatch(Backend& backend, const Batch& batch, Rows stream) const;

  // A workspace for the layers [first_layer, end_layer), whose weights are on `backend`, except for
  // the experts of the first `num_host_expert_layers` of them, which are on `host`. One of several
  // ranks needs `collectives`.
  Workspace CreateWorkspace(Backend& backend, int first_layer, int end_layer,
                            Backend* host = nullptr, int num_host_expert_layers = 0,
                            Collectives* collectives = nullptr) const;

  // Allocates all of the workspace's memory for passes within `limits`.
  void Reserve(Workspace& workspace, const PassLimits& limits) const;

  // Runs those of `layers` that the workspace has on `stream`, and calls `on_layer_stored` for each
  // as soon as it has issued the ops that write its KV or state. If they include the last layer,
  // the first rank also writes `logits` for the rows that `logit_rows` lists.
  void RunLayers(Workspace& workspace, LayerRange layers, Rows stream,
                 std::span<const int32_t> logit_rows, Rows logits,
                 absl::FunctionRef<void(int layer)> on_layer_stored) const;

  // Runs the workspace's layers on every row of `stream`, and leaves out the head.
  void RunWholeLayers(Workspace& workspace, Rows stream) const;

 private:
  void PlanTablesAndHead(WeightPlan& plan);
  void RunHead(Workspace& workspace, Rows hidden, Rows logits) const;

  const DecoderConfig config_;
  std::unique_ptr<Matrix> token_embedding_;
  std::unique_ptr<Matrix> position_embedding_;  // Null in a model with RoPE.
  std::optional<LayerInputs> layer_inputs_;
  std::deque<DecoderLayer> layers_;
  int last_keeping_layer_ = 0;  // The layers after it only read the KV of others.
  std::optional<Norm> final_norm_;
  std::unique_ptr<Matrix> head_;  // Null if the head is tied to the token embedding.
  std::unique_ptr<Buffer> head_bias_;
};

}  // namespace kvrelay
