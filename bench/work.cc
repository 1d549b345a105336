#include "bench/work.h"

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

double KvProjectionWeights(const DecoderConfig& config, const LayerConfig& layer) {
  return 2.0 * config.hidden_size * layer.attention.key_size();
}

// The MLPs of a layer that a batch goes through, if its tokens choose experts at random.
double NumMlpsUsed(const Routing& routing, int num_tokens) {
  if (routing.num_experts == 0) return 1;
  const double share_passed_over = 1 - 1.0 * routing.num_active / routing.num_experts;
  return routing.num_experts * (1 - std::pow(share_passed_over, num_tokens));
}

// Those that any of `num_tokens` goes through.
double LayerWeights(const DecoderConfig& config, const LayerConfig& layer, int num_tokens = 1) {
  const FeedForwardConfig& mlp = layer.feed_forward;
  return KvProjectionWeights(config, layer) +
         2.0 * config.hidden_size * layer.attention.query_size() +
         (mlp.is_gated ? 3.0 : 2.0) * config.hidden_size * mlp.size *
             NumMlpsUsed(mlp.routing, num_tokens) +
         1.0 * config.hidden_size * mlp.routing.num_experts;
}

double MatrixWeights(const DecoderConfig& config, int num_tokens) {
  double count = 1.0 * config.hidden_size * config.vocab_size;
  for (const LayerConfig& layer : config.layers) count += LayerWeights(config, layer, num_tokens);
  return count;
}

// The number of slots that the token after `num_past` others attends to, in one layer or in all.
double VisibleSlots(const LayerConfig& layer, int num_past) {
  const int window = layer.attention.window;
  return window == 0 ? num_past + 1 : std::min(window, num_past + 1);
}
double VisibleSlots(const DecoderConfig& config, int num_past) {
  double num_slots = 0;
  for (const LayerConfig& layer : config.layers) num_slots += VisibleSlots(layer, num_past);
  return num_slots;
}

double LayerFlops(const DecoderConfig& config, const LayerConfig& layer, int num_past) {
  return 2 * LayerWeights(config, layer) +
         4 * VisibleSlots(layer, num_past) * layer.attention.query_size();
}

}  // namespace

double PrefillFlops(const DecoderConfig& config, int num_tokens) {
  double flops = DecodeFlops(config, num_tokens - 1);
  for (int num_past = 0; num_past < num_tokens - 1; ++num_past) {
    for (int i = 0; i < config.num_layers() - 1; ++i)
      flops += LayerFlops(config, config.layers[i], num_past);
    // In the last layer, every token but the last needs only its keys and values.
    flops += 2 * KvProjectionWeights(config, config.layers.back());
  }
  return flops;
}

double DecodeFlops(const DecoderConfig& config, int num_past) {
  double flops = 2.0 * config.hidden_size * config.vocab_size;
  for (const LayerConfig& layer : config.layers) flops += LayerFlops(config, layer, num_past);
  return flops;
}

double DecodeBytes(const DecoderConfig& config, const ModelInfo& model, DType kv_dtype,
                   int num_past, int batch_size, int num_shared) {
  const double slot_bytes = model.Geometry(/*page_size=*/1, kv_dtype).SlotBytes(kv_dtype);
  const double num_visible = VisibleSlots(config, num_past);
  const double num_own = VisibleSlots(config, num_past - num_shared);
  return MatrixWeights(config, batch_size) * model.weight_bytes / model.num_parameters +
         (num_visible + (batch_size - 1) * num_own) * slot_bytes;
}

}  // namespace kvrelay
