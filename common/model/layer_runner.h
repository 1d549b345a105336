#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/model/config.h"
#include "common/model/scratch_rows.h"
#include "common/model/weights.h"
#include "kernels/backend.h"

namespace kvrelay {

AttentionSpec AttentionOf(const DecoderConfig& config);

// Runs a decoder's layers on one back end, and owns the activations within a layer. A layer is
// StoreKv() and then Finish(), which may be left out if only its KV is wanted.
class LayerRunner {
 public:
  // `config` and `backend` must outlive it. Its KvStore begins with the layer `first_layer`.
  LayerRunner(const DecoderConfig& config, Backend& backend, int first_layer);

  // Takes all the memory for passes within `limits`.
  void Reserve(const PassLimits& limits);

  // It must be planned for a batch before the batch's first layer.
  Attention& attention() { return *attention_; }
  // Waits until the KV of a layer can be gathered.
  void AwaitStored(int index) { attention_->AwaitStored(index - first_layer_); }

  // `hidden` is the residual stream [rows of the batch, hidden_size].
  void StoreKv(int index, const LayerWeights& layer, Rows hidden);

  // Attends, and adds both branches to the stream. If `kept_rows` lists any, ascending, only those
  // go on, moved to the front of `hidden`. Returns the rows that went on.
  Rows Finish(int index, const LayerWeights& layer, Rows hidden,
              std::span<const int32_t> kept_rows = {});

 private:
  Rows KeepRows(Rows x, std::span<const int32_t> indices);
  Rows Project(const NormWeights& norm, Rows hidden, const LinearWeights& linear,
               ScratchRows& scratch);
  void AddAttention(const LayerWeights& layer, Rows attended, Rows hidden);
  void AddMlp(const LayerWeights& layer, Rows wide, Rows hidden);
  template <typename Product>
  void AddBranch(const NormWeights& out_norm, Rows hidden, Product product);

  const DecoderConfig& config_;
  Backend& backend_;
  const int first_layer_;
  const std::unique_ptr<Attention> attention_;

  ScratchRows normalized_{backend_, config_.hidden_size};
  ScratchRows qkv_{backend_, config_.query_size() + 2 * config_.key_size()};
  ScratchRows attended_{backend_, config_.query_size()};
  ScratchRows mlp_{backend_, (config_.gated_mlp ? 2 : 1) * config_.mlp_size};
};

}  // namespace kvrelay
