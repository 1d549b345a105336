// The constants of a model's attention, as plain data.
#pragma once

#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace kvrelay {

// RoPE rotates elements i and i + size() of each query head and key head by Angle(position, i), and
// multiplies both by `magnitude`. The rest of the head is unchanged.
struct RopeSpec {
  std::vector<float> frequencies;  // Empty for a model without RoPE.
  float magnitude = 1;
  // Below this position an angle is a float product, as in transformers. Only a sliding context
  // window gets further, and there the product is exact, because a float's error would keep
  // growing.
  int exact_from = std::numeric_limits<int>::max();
  // LongRoPE's second set of frequencies, for the rows that PagedBatch::long_rows marks.
  std::vector<float> long_frequencies = {};

  int size() const { return static_cast<int>(frequencies.size()); }

  double Angle(int position, int i, bool is_long = false) const {
    const float frequency = is_long ? long_frequencies[i] : frequencies[i];
    if (position >= exact_from) return position * double{frequency};
    return static_cast<float>(position) * frequency;
  }
};

// Multiplies a query by a factor that steps up after every `period` tokens, which keeps attention
// sharp in a long context. With a `beta` of 0, the factor is always 1.
struct QueryScaling {
  float beta = 0;
  int period = 1;

  // transformers takes the position instead. That is the same unless the sequence was edited, and
  // would grow without end under a sliding context window.
  float After(int num_earlier_tokens) const {
    const int num_periods = num_earlier_tokens / period;
    return beta == 0 ? 1 : static_cast<float>(1 + beta * std::log(1.0 + num_periods));
  }
};

// Describes all the layers of one KvStore, which differ only in their RoPE and their sinks.
struct AttentionSpec {
  int num_heads = 0;  // Query head h reads KV head h / (num_heads / num_kv_heads).
  int num_kv_heads = 0;
  int head_dim = 0;
  float score_scale = 0;
  std::vector<RopeSpec> ropes = std::vector<RopeSpec>(1);  // Never empty.
  std::vector<int> layer_ropes;  // Each layer's index into `ropes`. Empty if all use the first.
  float score_cap = 0;           // Unless 0, a scaled score s becomes cap * tanh(s / cap).
  QueryScaling query_scaling = {};
  // Empty, or [layer][num_heads]. A head's sink is the score of one more slot, whose value is zero.
  // It is neither scaled nor capped.
  std::vector<float> sinks = {};

  int RopeIndexOf(int layer) const { return layer_ropes.empty() ? 0 : layer_ropes[layer]; }

  // Minus infinity if there is none.
  float SinkOf(int layer, int head) const {
    return sinks.empty() ? -std::numeric_limits<float>::infinity()
                         : sinks[layer * num_heads + head];
  }

  // The spec of these layers, renumbered from 0, with only the RoPEs that they use. It must have no
  // sinks yet.
  AttentionSpec ForLayers(std::span<const int> layers) const;

  // The spec of the layers from `first_layer` on, renumbered from 0. It must have no sinks yet.
  AttentionSpec FromLayer(int first_layer) const {
    AttentionSpec rest = *this;
    if (!layer_ropes.empty()) {
      rest.layer_ropes.assign(layer_ropes.begin() + first_layer, layer_ropes.end());
    }
    return rest;
  }
};

}  // namespace kvrelay
