#include "bench/work.h"

#include <algorithm>

namespace kvrelay {
namespace {

double KvProjectionWeights(const DecoderConfig& c) { return 2.0 * c.hidden_size * c.key_size(); }

double WeightsPerLayer(const DecoderConfig& c) {
  return KvProjectionWeights(c) + 2.0 * c.hidden_size * c.query_size() +
         (c.gated_mlp ? 3.0 : 2.0) * c.hidden_size * c.mlp_size;
}

double MatrixWeights(const DecoderConfig& c) {
  return c.num_layers * WeightsPerLayer(c) + 1.0 * c.hidden_size * c.vocab_size;
}

// The slots that the token after `num_past` others attends to, over the first `num_layers` layers.
double VisibleSlots(const DecoderConfig& c, int num_past, int num_layers) {
  double num_slots = 0;
  for (const int window : std::span(c.windows).first(num_layers)) {
    num_slots += window == 0 ? num_past + 1 : std::min(window, num_past + 1);
  }
  return num_slots;
}

}  // namespace

double PrefillFlops(const DecoderConfig& c, int num_tokens) {
  // Of the last layer, every token but the last needs only its keys and values.
  const int num_whole_layers = c.num_layers - 1;
  double flops = DecodeFlops(c, num_tokens - 1);
  for (int num_past = 0; num_past < num_tokens - 1; ++num_past) {
    flops += 2 * (num_whole_layers * WeightsPerLayer(c) + KvProjectionWeights(c)) +
             4 * VisibleSlots(c, num_past, num_whole_layers) * c.query_size();
  }
  return flops;
}

double DecodeFlops(const DecoderConfig& c, int num_past) {
  return 2 * MatrixWeights(c) + 4 * VisibleSlots(c, num_past, c.num_layers) * c.query_size();
}

double DecodeBytes(const DecoderConfig& c, const ModelInfo& model, DType kv_dtype, int num_past,
                   int batch_size, int num_shared) {
  const double slot_bytes = model.Geometry(/*page_size=*/1, kv_dtype).SlotBytes(kv_dtype);
  const double num_visible = VisibleSlots(c, num_past, c.num_layers);
  const double num_own = VisibleSlots(c, num_past - num_shared, c.num_layers);
  return MatrixWeights(c) * model.weight_bytes / model.num_parameters +
         (num_visible + (batch_size - 1) * num_own) * slot_bytes;
}

}  // namespace kvrelay
