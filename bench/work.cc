#include "bench/work.h"

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

// The weights that a token must go through for the layer to write its cache.
double CacheWeights(const DecoderConfig& config, const LayerConfig& layer) {
  const double hidden = config.hidden_size;
  if (layer.delta_net)
    return hidden * (layer.delta_net->projected_size() - layer.delta_net->value_size());
  const AttentionConfig& attention = layer.attention;
  return hidden *
         (attention.projected_size() - (attention.is_gated ? 2 : 1) * attention.query_size());
}

// Those of attention or of a recurrence.
double MixerWeights(const DecoderConfig& config, const LayerConfig& layer) {
  const double hidden = config.hidden_size;
  if (layer.delta_net)
    return hidden * (layer.delta_net->projected_size() + layer.delta_net->value_size());
  return hidden * (layer.attention.projected_size() + layer.attention.query_size());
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
  const double mlp_width = mlp.size * NumMlpsUsed(mlp.routing, num_tokens) + mlp.shared_size;
  // A layer's own input takes three products: one makes it, and two add it to the stream.
  const double num_rows =
      (mlp.is_gated ? 3 : 2) * mlp_width + mlp.routing.num_experts + 3 * config.layer_inputs.size;
  return MixerWeights(config, layer) + num_rows * config.hidden_size;
}

double MatrixWeights(const DecoderConfig& config, int num_tokens) {
  double count = 1.0 * config.hidden_size * config.vocab_size;
  for (const LayerConfig& layer : config.layers) count += LayerWeights(config, layer, num_tokens);
  return count;
}

// The number of slots that the token after `num_past` others attends to.
double VisibleSlots(const LayerConfig& layer, int num_past) {
  const int window = layer.attention.window;
  return window == 0 ? num_past + 1 : std::min(window, num_past + 1);
}

// The bytes of those slots in all layers.
double VisibleBytes(const DecoderConfig& config, DType kv_dtype, int num_past) {
  double size_bytes = 0;
  for (const LayerConfig& layer : config.layers) {
    if (layer.delta_net) continue;
    const LayerShape read{layer.attention.num_kv_heads, layer.attention.head_dim};
    size_bytes += VisibleSlots(layer, num_past) * read.SlotBytes(kv_dtype);
  }
  return size_bytes;
}

// Each element of a recurrent head's matrix is decayed, and is in three multiply-adds.
double LayerFlops(const DecoderConfig& config, const LayerConfig& layer, int num_past) {
  return 2 * LayerWeights(config, layer) +
         (layer.delta_net ? 7.0 * layer.delta_net->shape().matrix_floats()
                          : 4 * VisibleSlots(layer, num_past) * layer.attention.query_size());
}

}  // namespace

double PrefillFlops(const DecoderConfig& config, int num_tokens) {
  double flops = DecodeFlops(config, num_tokens - 1);
  // Every token but the last stops once it has written to the last layer that keeps anything.
  int last = config.num_layers() - 1;
  while (config.layers[last].attention.kv_source) --last;
  for (int num_past = 0; num_past < num_tokens - 1; ++num_past) {
    for (int i = 0; i < last; ++i) flops += LayerFlops(config, config.layers[i], num_past);
    flops += 2 * CacheWeights(config, config.layers[last]);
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
  const double state_bytes = model.Geometry(/*page_size=*/1, kv_dtype).StateBytes();
  return MatrixWeights(config, batch_size) * model.weight_bytes / model.num_parameters +
         VisibleBytes(config, kv_dtype, num_past) +
         (batch_size - 1) * VisibleBytes(config, kv_dtype, num_past - num_shared) +
         batch_size * state_bytes;
}

}  // namespace kvrelay
